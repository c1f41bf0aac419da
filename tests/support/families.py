"""One net of each bundled family, with the overrides that make it small enough to run."""

TOKENS = "Ids(128)"
# Language models are cut to a size that two cores can run, and keep their own kind of block.
SMALL = {"input": TOKENS, "vocab": 8192, "depth": 3}
NARROW = SMALL | {"width": 1024, "hidden": 3072, "heads": 16}
AS_BUNDLED = """alexnet c3d clip_vit_b_32 convnext_tiny convnextv2_atto crnn dcgan_generator ddpm_cifar10
densenet121 dinov2_small dit_s_2 efficientnet_b0 fpn_resnet50 gcn googlenet inception_v3 lenet5 maxvit_t
mixer_b_16 mnasnet1_0 mobilenet_v2 mobilenet_v3_large dm_nfnet_f0 pointnet regnet_y_800mf resnest14d resnet18
resnet50 resnet18_textbook resnext50_32x4d shufflenet_v2_x1_0 siamese squeezenet1_1 swin_t textcnn unet vae
vgg16 vit_b_16 yolo"""
FAMILIES = {
    **{net: {} for net in AS_BUNDLED.split()},
    "bert_base": {"input": dict.fromkeys(["ids", "mask", "segments"], TOKENS)},
    "gpt2": {"input": TOKENS},
    "smollm2_135m": {"input": TOKENS},
    "t5_small": {
        "input": dict.fromkeys(["ids", "mask", "decoder_ids", "decoder_mask"], TOKENS)
    },
    "whisper_tiny": {"input": {"spectrogram": "[80, 3000]", "ids": "Ids(32)"}},
    "wavenet": {"input": "Ids(2048)"},
    **dict.fromkeys(["gemma3", "qwen2", "qwen3", "mamba"], SMALL),
    **dict.fromkeys(["gemma2", "mistral", "phi3"], NARROW),
    "mixtral": NARROW | {"hidden": 1024},
}
