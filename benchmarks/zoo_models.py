"""The architectures that `zoo.py` runs: the libraries' own classes, in small configurations with random weights."""

import dataclasses
import inspect
from collections.abc import Callable

import torch
import zoo_graphs

VOCABULARY = 128


@dataclasses.dataclass
class Model:
    library: str
    family: str
    build: Callable
    # Takes a batch size, a step from 0 to 3 by which the other sizes grow, and whether it is for training.
    # Gives positional and keyword arguments.
    inputs: Callable
    # Changes the built model in place. Such a model is not trained.
    quantise: Callable | None = None


MODELS = {}


def tokens(batch, length):
    return torch.randint(3, VOCABULARY - 8, (batch, length))


def text(batch, step, training=False):
    """Tokens whose first row is padded."""
    ids = tokens(batch, 9 + 4 * step)
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return (), {"input_ids": ids, "attention_mask": mask} | ({"labels": ids.clone()} if training else {})


def labelled(inputs, labels):
    def make(batch, step, training):
        args, kwargs = inputs(batch, step, False)
        return args, kwargs | ({"labels": labels(batch, step)} if training else {})

    return make


def classes(batch, step):
    return torch.randint(2, (batch,))


def with_target(inputs):
    def make(batch, step, training):
        target = {"labels" if training else "decoder_input_ids": tokens(batch, 5 + step)}
        return (), inputs(batch, step, False)[1] | target

    return make


def picture(batch, step, side, growth):
    return torch.randn(batch, 3, side + growth * step, side + growth * step)


def images(side=64, growth=16):
    return lambda batch, step, training: ((picture(batch, step, side, growth),), {})


def pixels(side=32, growth=0):
    return lambda batch, step, training: ((), {"pixel_values": picture(batch, step, side, growth)})


def sound(name, shape):
    return lambda batch, step, training: ((), {name: torch.randn(batch, *shape(step))})


def captioned(batch, step, training):
    return (), text(batch, step)[1] | pixels()(batch, step, training)[1] | {"return_loss": training}


def illustrated(batch, step, training):
    _, kwargs = text(batch, step, training)
    kwargs["input_ids"][:, 1:5] = VOCABULARY - 1
    return (), kwargs | pixels()(batch, step, training)[1]


def scenes(batch, step, training):
    target = {"boxes": torch.tensor([[4.0, 6, 40, 44], [20, 10, 60, 50]]), "labels": torch.tensor([1, 2])}
    return (list(picture(batch, step, 64, 16)), [target] * batch if training else None), {}


# Each configuration takes those of these fields that it has.
SMALL = {
    VOCABULARY: "vocab_size",
    32: "hidden_size d_model n_embd dim embedding_size pooler_hidden_size word_embed_proj_dim projection_dim",
    48: "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_key_value_heads"
    " num_experts_per_tok eos_token_id sep_token_id",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"
    " num_experts num_local_experts n_routed_experts",
    8: "head_dim d_kv sliding_window",
    1: "bos_token_id cls_token_id decoder_start_token_id",
    0: "pad_token_id",
}


def small_config(config_class, **changes):
    fields = inspect.signature(config_class).parameters
    small = {name: value for value, names in SMALL.items() for name in names.split() if name in fields}
    return config_class(**small | changes)


def hugging_face(name, family, class_name, inputs, parts=(), **changes):
    """`parts` gives, for each nested configuration, the name of its class and its changes."""

    def build():
        import transformers

        model_class = getattr(transformers, class_name)
        nested = {key: small_config(getattr(transformers, kind), **own) for key, (kind, own) in dict(parts).items()}
        return model_class(small_config(model_class.config_class, **changes, **nested))

    MODELS[name] = Model("transformers", family, build, inputs)


def timm(name, architecture, inputs, **changes):
    def build():
        import timm

        return timm.create_model(architecture, num_classes=10, **changes)

    MODELS[name] = Model("timm", "vision", build, inputs)


def torchvision(name, family, inputs, build):
    def imported():
        import torchvision

        return build(torchvision.models)

    MODELS[name] = Model("torchvision", family, imported, inputs)


def detector(models, kind, **changes):
    backbone = models.resnet.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1], width_per_group=4)
    backbone = torch.nn.Sequential(*list(backbone.children())[:5], torch.nn.Conv2d(256, 32, 3, stride=2))
    backbone.out_channels = 32
    anchors = models.detection.rpn.AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    anchors = {"rpn_anchor_generator" if kind == "FasterRCNN" else "anchor_generator": anchors}
    return getattr(models.detection, kind)(backbone, num_classes=3, min_size=64, max_size=96, **anchors, **changes)


classified = labelled(text, classes)
hugging_face("bert", "encoder", "BertForMaskedLM", text)
hugging_face("roberta", "encoder", "RobertaForSequenceClassification", classified)
hugging_face("distilbert", "encoder", "DistilBertForTokenClassification", text, num_labels=VOCABULARY)
hugging_face("albert", "encoder", "AlbertForMaskedLM", text)
hugging_face("mpnet", "encoder", "MPNetForSequenceClassification", classified)
hugging_face(
    "deberta_v2",
    "encoder",
    "DebertaV2ForMaskedLM",
    text,
    relative_attention=True,
    position_buckets=8,
    pos_att_type=["p2c", "c2p"],
)
hugging_face("modernbert", "encoder", "ModernBertForMaskedLM", text, local_attention=8)

hugging_face("gpt2", "decoder", "GPT2LMHeadModel", text)
hugging_face("opt", "decoder", "OPTForCausalLM", text)
hugging_face("bloom", "decoder", "BloomForCausalLM", text)
hugging_face("gpt_neox", "decoder", "GPTNeoXForCausalLM", text)
hugging_face("falcon", "decoder", "FalconForCausalLM", text)
hugging_face("llama", "decoder", "LlamaForCausalLM", text)
hugging_face("mistral", "decoder", "MistralForCausalLM", text)
hugging_face("qwen3", "decoder", "Qwen3ForCausalLM", text)
hugging_face("gemma2", "decoder", "Gemma2ForCausalLM", text)
hugging_face("gemma3", "decoder", "Gemma3ForCausalLM", text, layer_types=["sliding_attention", "full_attention"])
hugging_face("phi3", "decoder", "Phi3ForCausalLM", text, sliding_window=None)

hugging_face("mixtral", "experts", "MixtralForCausalLM", text, sliding_window=None)
hugging_face("qwen3_moe", "experts", "Qwen3MoeForCausalLM", text)
hugging_face("gpt_oss", "experts", "GptOssForCausalLM", text)
hugging_face(
    "deepseek_v3",
    "experts",
    "DeepseekV3ForCausalLM",
    text,
    num_key_value_heads=4,
    first_k_dense_replace=1,
    n_group=2,
    topk_group=1,
    kv_lora_rank=16,
    q_lora_rank=16,
    qk_rope_head_dim=8,
    qk_nope_head_dim=8,
    v_head_dim=8,
)

hugging_face("mamba", "state space", "MambaForCausalLM", text, state_size=4)
hugging_face("mamba2", "state space", "Mamba2ForCausalLM", text, head_dim=16, state_size=8, n_groups=1, chunk_size=8)

hugging_face("t5", "encoder-decoder", "T5ForConditionalGeneration", with_target(text), decoder_start_token_id=0)
hugging_face("bart", "encoder-decoder", "BartForConditionalGeneration", with_target(text))
hugging_face("marian", "encoder-decoder", "MarianMTModel", with_target(text))

hugging_face(
    "whisper",
    "audio",
    "WhisperForConditionalGeneration",
    with_target(sound("input_features", lambda step: (16, 40))),
    num_mel_bins=16,
    max_source_positions=20,
    begin_suppress_tokens=None,
)
hugging_face(
    "wav2vec2",
    "audio",
    "Wav2Vec2ForCTC",
    labelled(sound("input_values", lambda step: (800 + 160 * step,)), lambda batch, step: tokens(batch, 4)),
    conv_dim=(16, 16),
    conv_stride=(5, 4),
    conv_kernel=(10, 8),
    num_conv_pos_embeddings=16,
    num_conv_pos_embedding_groups=2,
)
hugging_face(
    "ast",
    "audio",
    "ASTForAudioClassification",
    labelled(sound("input_values", lambda step: (48, 32)), classes),
    max_length=48,
    num_mel_bins=32,
)

PATCHES = {"image_size": 32, "patch_size": 16}
hugging_face(
    "clip",
    "vision and text",
    "CLIPModel",
    captioned,
    {"text_config": ("CLIPTextConfig", {}), "vision_config": ("CLIPVisionConfig", PATCHES)},
)
hugging_face(
    "siglip",
    "vision and text",
    "SiglipModel",
    captioned,
    {"text_config": ("SiglipTextConfig", {}), "vision_config": ("SiglipVisionConfig", PATCHES)},
)
hugging_face(
    "llava",
    "vision and text",
    "LlavaForConditionalGeneration",
    illustrated,
    {"text_config": ("LlamaConfig", {}), "vision_config": ("CLIPVisionConfig", PATCHES)},
    image_token_index=VOCABULARY - 1,
)

hugging_face("vit", "vision", "ViTForImageClassification", labelled(pixels(), classes), image_size=32, patch_size=8)
hugging_face("dinov2", "vision", "Dinov2Model", pixels(32, 8), image_size=32, patch_size=8)
hugging_face(
    "segformer",
    "segmentation",
    "SegformerForSemanticSegmentation",
    labelled(pixels(64, 32), lambda batch, step: torch.randint(2, (batch, 64 + 32 * step, 64 + 32 * step))),
    depths=[1] * 4,
    hidden_sizes=[8, 16, 16, 32],
    num_attention_heads=[1, 2, 2, 4],
    decoder_hidden_size=16,
)
hugging_face(
    "detr",
    "detection",
    "DetrForObjectDetection",
    pixels(64, 16),
    {
        "backbone_config": (
            "ResNetConfig",
            {"depths": [1] * 4, "hidden_sizes": [16, 16, 32, 32], "out_features": ["stage4"]},
        )
    },
    num_queries=6,
)
hugging_face(
    "yolos",
    "detection",
    "YolosForObjectDetection",
    pixels(32, 8),
    image_size=[32, 32],
    patch_size=8,
    num_detection_tokens=4,
)

SHALLOW = {"depth": 2, "embed_dim": 32, "num_heads": 2, "img_size": 32, "patch_size": 8}
timm("efficientnet", "test_efficientnet", images(), drop_path_rate=0.1)
timm("mobilenet_v4", "mobilenetv4_conv_small_035", images())
timm("convnext_v2", "convnextv2_atto", images(), depths=(1, 1, 2, 1), dims=(16, 16, 32, 32))
timm("nfnet", "test_nfnet", images())
timm("seresnext", "seresnext26d_32x4d", images(), layers=(1, 1, 1, 1), channels=(16, 16, 32, 32), cardinality=4)
timm("deit", "deit_tiny_distilled_patch16_224", images(32, 8), dynamic_img_size=True, **SHALLOW)
timm("eva02", "eva02_tiny_patch14_224", images(32, 0), **SHALLOW)
timm("beit", "beit_base_patch16_224", images(32, 0), **SHALLOW)
timm(
    "swin",
    "swin_tiny_patch4_window7_224",
    images(32, 0),
    img_size=32,
    window_size=4,
    embed_dim=16,
    depths=(2, 2),
    num_heads=(2, 2),
)
timm("pvt_v2", "pvt_v2_b0", images(64, 32), depths=(1, 1, 1, 1), embed_dims=(16, 16, 40, 32))

torchvision(
    "resnet",
    "vision",
    images(),
    lambda models: models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1], num_classes=10, width_per_group=8),
)
torchvision("densenet", "vision", images(), lambda models: models.DenseNet(8, (2, 2, 2), 16, num_classes=10))
torchvision(
    "mobilenet_v2",
    "vision",
    images(),
    lambda models: models.MobileNetV2(10, 0.25, [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]),
)
torchvision(
    "shufflenet_v2",
    "vision",
    images(),
    lambda models: models.ShuffleNetV2([2, 2, 2], [8, 16, 32, 32, 64], num_classes=10),
)
torchvision("squeezenet", "vision", images(), lambda models: models.SqueezeNet("1_1", num_classes=10))
torchvision(
    "swin_v2",
    "vision",
    images(32, 12),
    lambda models: models.SwinTransformer(
        [4, 4],
        16,
        [2, 2],
        [2, 2],
        [4, 4],
        num_classes=10,
        block=models.swin_transformer.SwinTransformerBlockV2,
        downsample_layer=models.swin_transformer.PatchMergingV2,
    ),
)
torchvision(
    "lraspp",
    "segmentation",
    images(),
    lambda models: models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3),
)
torchvision(
    "retinanet", "detection", scenes, lambda models: detector(models, "RetinaNet", score_thresh=0.0, topk_candidates=8)
)
torchvision(
    "faster_rcnn",
    "detection",
    scenes,
    lambda models: detector(
        models, "FasterRCNN", rpn_post_nms_top_n_test=8, rpn_post_nms_top_n_train=8, box_batch_size_per_image=8
    ),
)


def diffusers(name, class_name, inputs, **config):
    def build():
        import diffusers

        return getattr(diffusers, class_name)(**config)

    MODELS[name] = Model("diffusers", "diffusion", build, inputs)


def latents(growth, conditions):
    def make(batch, step, training):
        noisy = torch.randn(batch, 4, 8 + growth * step, 8 + growth * step)
        return (noisy,), {"timestep": torch.randint(1000, (batch,)), **conditions(batch, step)}

    return make


diffusers(
    "unet",
    "UNet2DConditionModel",
    latents(4, lambda batch, step: {"encoder_hidden_states": torch.randn(batch, 5 + step, 16)}),
    block_out_channels=(16, 32),
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    layers_per_block=1,
    norm_num_groups=8,
    cross_attention_dim=16,
    attention_head_dim=4,
)
diffusers(
    "dit",
    "DiTTransformer2DModel",
    latents(0, lambda batch, step: {"class_labels": torch.randint(10, (batch,))}),
    sample_size=8,
    num_layers=2,
    num_attention_heads=2,
    attention_head_dim=8,
    num_embeds_ada_norm=10,
)


def graph(batch, step, training):
    nodes = 10 * batch + step
    return (torch.randn(nodes, 8), torch.randint(nodes, (2, 3 * nodes + 1))), {}


def graph_network(name, layer):
    MODELS[name] = Model("zoo_graphs.py", "graph", lambda: zoo_graphs.Network(layer), graph)


graph_network("gcn", zoo_graphs.Convolution)
graph_network("graphsage", zoo_graphs.Sage)
graph_network("gat", zoo_graphs.Attention)


def torchao(name, base, configure):
    """A model of the zoo with quantised weights. Those have no gradients."""

    def quantise(model):
        from torchao import quantization

        quantization.quantize_(model, configure(quantization))

    entry = MODELS[base]
    MODELS[name] = Model("torchao", "quantised", entry.build, entry.inputs, quantise)


torchao("llama_int8", "llama", lambda it: it.Int8WeightOnlyConfig())
torchao("llama_int4", "llama", lambda it: it.IntxWeightOnlyConfig(torch.int4, granularity=it.PerGroup(16)))
torchao("roberta_int8_dynamic", "roberta", lambda it: it.Int8DynamicActivationInt8WeightConfig())
