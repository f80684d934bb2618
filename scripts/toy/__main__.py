"""Train one of the toy's networks on one core. Run it with ComfyUI's Python: python -m scripts.toy --help"""

import argparse
import random
from pathlib import Path

import torch

from sparsp_core import toy
from sparsp_core.bootstrap import import_comfy

FILES = {"t2v": toy.MODEL_FILE, "i2v": toy.IMAGE_MODEL_FILE, "vae": toy.VAE_FILE}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.toy", description=__doc__)
    parser.add_argument("network", choices=FILES, help="i2v starts from the t2v weights")
    parser.add_argument("--minutes", type=float, default=40)
    parser.add_argument("--resume", action="store_true", help="start from the weights in toy/")
    parser.add_argument("--comfyui", required=True, help="ComfyUI's folder; 0.3.75 can train on a CPU")
    args = parser.parse_args()
    import_comfy(str(Path(args.comfyui).resolve()), {"cpu": True, "use_pytorch_cross_attention": True})
    from scripts.toy import networks

    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    path = FILES[args.network]
    path.parent.mkdir(parents=True, exist_ok=True)
    trainers = {"t2v": networks.train_text_to_video, "i2v": networks.train_image_to_video, "vae": networks.train_vae}
    trainers[args.network](args.minutes, path, args.resume)


if __name__ == "__main__":
    main()
