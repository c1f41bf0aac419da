"""Import each torchvision classifier of the zoo, or 30 of timm's, and load its weights into the spec."""

import argparse
import time

import timm
import torchvision

import archdsl

TIMM = """cspresnet50 cs3darknet_m darknet53 densenetblur121d dla34 dpn68 ecaresnet26t efficientnet_lite0
    ese_vovnet19b_dw fbnetc_100 gernet_s ghostnet_100 hardcorenas_a hgnetv2_b0 hrnet_w18_small inception_v4
    lcnet_050 mixnet_s mobilenetv4_conv_small mobileone_s0 nf_resnet26 repvgg_a0 res2net50_26w_4s resnest14d
    resnetv2_50 rexnet_100 selecsls42b seresnext26d_32x4d tf_efficientnet_b0 xception41"""


def torchvision_models():
    for name in torchvision.models.list_models(torchvision.models):
        if not name.startswith(("swin", "maxvit")):
            size = 224 if name.startswith("vit") else 96
            yield name, torchvision.models.get_model(name), (3, size, size)


def timm_models():
    for name in TIMM.split():
        yield name, timm.create_model(name), (3, 128, 128)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["torchvision", "timm"])
    outcomes = []
    for name, model, shape in {"torchvision": torchvision_models, "timm": timm_models}[
        parser.parse_args().library
    ]():
        start = time.perf_counter()
        try:
            text = archdsl.from_module(model, shape)
            archdsl.load(text=text, weights=model)
            outcome = f"{len(text.splitlines())} lines"
        except (archdsl.ImportRefused, archdsl.WeightsError) as refusal:
            outcome = f"refused: {refusal}"
        outcomes.append(outcome)
        print(f"{name}: {time.perf_counter() - start:.1f} s, {outcome}", flush=True)
    print(
        f"{sum(each.endswith('lines') for each in outcomes)} of {len(outcomes)} round-trip"
    )
