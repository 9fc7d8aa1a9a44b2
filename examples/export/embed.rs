//! Embeds token ids with the MiniLM that `export_models.py` writes, and prints the embedding.
//!
//!     cargo run --release -p firesteel-model --example embed -- minilm.firesteel 101 7592 2088 102

use std::error::Error;
use std::process::ExitCode;

use firesteel_model::{Model, TensorView};

fn embed() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or("usage: embed MODEL ID...")?;
    let ids = arguments.map(|id| id.parse()).collect::<Result<Vec<i64>, _>>()?;
    let mask = vec![1i64; ids.len()];
    let sizes = [1, ids.len()];

    let model = Model::load(path)?;
    let results = model.run(&[TensorView::new(&ids, &sizes), TensorView::new(&mask, &sizes)])?;
    let embedding = results[0].as_slice::<f32>().ok_or("the embedding is not float32")?;
    embedding.iter().for_each(|value| println!("{value}"));
    Ok(())
}

fn main() -> ExitCode {
    match embed() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
