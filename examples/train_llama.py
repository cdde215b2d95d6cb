"""Train a small Llama on real text. The loop is in tpnorm/train/loop.py.

torchrun examples/train_llama.py
torchrun --nproc-per-node 2 examples/train_llama.py --steps 500 --dropout 0.1 --out runs/first
"""

from tpnorm.train import main

if __name__ == "__main__":
    main()
