//! The policy for when a Program is warmed up, recorded as a CUDA graph, and replayed.
//!
//! A graph reads and writes fixed addresses. An input that keeps its address is *static*, and is
//! used in place. Any other input is copied to a buffer that the graph owns, and copied back if it
//! is written. Addresses are compared before every replay, so wrongly assuming that an input is
//! static can cost a new recording, but never gives a wrong answer.

use firesteel_ir::Foreign;
use rustc_hash::FxHashMap;

use crate::ALIGNMENT;

/// Limits on the situations per Program and the recordings per situation, because each recording
/// holds memory for its inputs and results.
const MOST_SITUATIONS: usize = 64;
const MOST_RECORDINGS: u32 = 8;

/// The operators that are known never to synchronise with the device. A failed capture can corrupt
/// the state of the random number generator, so no others are tried.
const CAPTURABLE: &str = "mm bmm addmm baddbmm addbmm convolution convolution_backward copy_ cumsum topk \
    native_dropout bernoulli_ uniform_ normal_ rand randn rand_like randn_like _fused_rms_norm _fused_rms_norm_backward \
    max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d \
    _adaptive_avg_pool2d_backward upsample_nearest2d upsample_bilinear2d div floor_divide fmod remainder \
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward \
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward \
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward";

/// Why a call cannot be part of a CUDA graph, or `None` if it can. `takes_number` says that one of
/// its arguments is a Python float that varies between calls.
pub fn obstacle(op: &Foreign, takes_number: bool) -> Option<String> {
    let stem = op.name.strip_prefix("aten::").and_then(|name| name.split('.').next());
    let reason = match stem {
        None => "may run Python code, which a replay would skip",
        Some(_) if takes_number => "takes a float that varies, which a graph would fix",
        Some(stem) if CAPTURABLE.split_whitespace().any(|known| known == stem) => return None,
        Some(_) => "may wait for the device",
    };
    Some(format!("{} {reason}", op.name))
}

#[derive(Clone, Copy)]
pub struct GraphInput {
    pub address: usize,
    pub is_parameter: bool,
}

/// The key under which calls share a graph. It includes the parameters' addresses, so layers of a
/// model that share compiled code each get a graph of their own.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct GraphKey {
    symbols: Vec<i64>,
    stream: usize,
    /// Identifies the settings by which libraries choose their kernels, such as the use of TF32.
    settings: usize,
    parameters: Vec<usize>,
}

impl GraphKey {
    pub fn new(symbols: &[i64], stream: usize, settings: usize, inputs: &[GraphInput]) -> Self {
        let parameters =
            inputs.iter().filter(|input| input.is_parameter).map(|input| input.address).collect();
        GraphKey { symbols: symbols.into(), stream, settings, parameters }
    }
}

#[derive(Debug, PartialEq)]
pub enum Decision<G> {
    /// Run without a graph, so that libraries can create their plans and workspaces before capture.
    WarmUp,
    /// Record a graph, pass it to [`GraphPolicy::keep`], and replay it. The flags say which inputs
    /// are static.
    Record(Vec<bool>),
    Replay(G),
    /// Run without a graph. The reason is given only the first time.
    Without(Option<&'static str>),
}

struct History<G> {
    /// The address of each static input. `None` for an input that has moved or is misaligned.
    addresses: Vec<Option<usize>>,
    graph: Option<G>,
    recordings: u32,
}

/// The graphs of one Program.
pub struct GraphPolicy<G> {
    /// `None` marks a situation in which the policy has given up on graphs.
    situations: FxHashMap<GraphKey, Option<History<G>>>,
    is_full: bool,
}

impl<G> Default for GraphPolicy<G> {
    fn default() -> Self {
        GraphPolicy { situations: FxHashMap::default(), is_full: false }
    }
}

impl<G: Clone> GraphPolicy<G> {
    pub fn decide(&mut self, situation: &GraphKey, inputs: &[GraphInput]) -> Decision<G> {
        let Some(entry) = self.situations.get_mut(situation) else {
            if self.situations.len() >= MOST_SITUATIONS {
                let is_news = !std::mem::replace(&mut self.is_full, true);
                return Decision::Without(
                    is_news.then_some("it has met too many sizes or sets of parameters"),
                );
            }
            let usable = |input: &GraphInput| {
                input.address.is_multiple_of(ALIGNMENT).then_some(input.address)
            };
            let history = History {
                addresses: inputs.iter().map(usable).collect(),
                graph: None,
                recordings: 0,
            };
            self.situations.insert(situation.clone(), Some(history));
            return Decision::WarmUp;
        };
        let Some(history) = entry else { return Decision::Without(None) };
        for (address, input) in history.addresses.iter_mut().zip(inputs) {
            if address.take_if(|address| *address != input.address).is_some() {
                history.graph = None;
            }
        }
        if let Some(graph) = &history.graph {
            return Decision::Replay(graph.clone());
        } else if history.recordings == MOST_RECORDINGS {
            *entry = None;
            return Decision::Without(Some("inputs that seemed static keep moving"));
        }
        history.recordings += 1;
        Decision::Record(history.addresses.iter().map(Option::is_some).collect())
    }

    /// Stores a recorded graph. `None` means that the recording failed, and then no other is tried
    /// in that situation.
    pub fn keep(&mut self, situation: &GraphKey, graph: Option<G>) {
        if let Some(entry) = self.situations.get_mut(situation) {
            *entry = entry
                .take()
                .zip(graph)
                .map(|(history, graph)| History { graph: Some(graph), ..history });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Decision::*;
    use super::*;

    /// Simulates a call whose first input is a parameter. The stand-in for a recorded graph is the
    /// number of its static inputs.
    fn call(policy: &mut GraphPolicy<usize>, size: i64, addresses: &[usize]) -> Decision<usize> {
        let inputs: Vec<_> = (0..)
            .zip(addresses)
            .map(|(at, &address)| GraphInput { address, is_parameter: at == 0 })
            .collect();
        let situation = GraphKey::new(&[size], 0, 0, &inputs);
        let decision = policy.decide(&situation, &inputs);
        if let Record(statics) = &decision {
            policy.keep(&situation, Some(statics.iter().filter(|&&is_static| is_static).count()));
        }
        decision
    }

    #[test]
    fn inputs_that_stay_and_are_aligned_are_static() {
        let policy = &mut GraphPolicy::default();
        assert_eq!(call(policy, 2, &[16, 32, 48, 68]), WarmUp);
        assert_eq!(call(policy, 2, &[16, 32, 96, 68]), Record(vec![true, true, false, false]));
        assert_eq!(call(policy, 2, &[16, 32, 48, 72]), Replay(2));
        assert_eq!(call(policy, 2, &[16, 64, 48, 72]), Record(vec![true, false, false, false]));
        assert_eq!(call(policy, 2, &[16, 32, 80, 72]), Replay(1));
    }

    #[test]
    fn each_size_and_set_of_parameters_has_its_graph() {
        let policy = &mut GraphPolicy::default();
        for expected in [WarmUp, Record(vec![true]), Replay(1)] {
            for (size, parameter) in [(2, 16), (3, 16), (2, 32)] {
                assert_eq!(call(policy, size, &[parameter]), expected);
            }
        }
    }

    #[test]
    fn the_number_of_situations_is_bounded() {
        let policy = &mut GraphPolicy::default();
        assert!((0..MOST_SITUATIONS as i64).all(|size| call(policy, size, &[16]) == WarmUp));
        assert!(matches!(call(policy, -1, &[16]), Without(Some(_))));
        assert_eq!(call(policy, -2, &[16]), Without(None));
        assert_eq!(call(policy, 0, &[16]), Record(vec![true]));
    }

    #[test]
    fn it_gives_up_on_inputs_that_move_one_after_another() {
        let policy = &mut GraphPolicy::default();
        let mut addresses = [16; 12];
        call(policy, 2, &addresses);
        for moved in 1..=MOST_RECORDINGS as usize {
            addresses[moved] = 32;
            assert!(matches!(call(policy, 2, &addresses), Record(_)));
        }
        addresses[11] = 32;
        assert!(matches!(call(policy, 2, &addresses), Without(Some(_))));
        assert_eq!(call(policy, 2, &addresses), Without(None));
    }

    #[test]
    fn a_failed_recording_is_not_repeated() {
        let mut policy = GraphPolicy::<()>::default();
        let situation = GraphKey::new(&[], 0, 0, &[]);
        assert_eq!([(); 2].map(|()| policy.decide(&situation, &[])), [WarmUp, Record(Vec::new())]);
        policy.keep(&situation, None);
        assert_eq!(policy.decide(&situation, &[]), Without(None));
    }

    #[test]
    fn only_known_operators_are_captured() {
        let is_captured =
            |name, takes_number| obstacle(&Foreign::pure(name), takes_number).is_none();
        assert!(is_captured("aten::addmm", false) && is_captured("aten::bernoulli_.float", false));
        assert!(!is_captured("aten::addmm", true) && !is_captured("aten::linalg_inv_ex", false));
        assert!(!is_captured("user::mm", false));
    }
}
