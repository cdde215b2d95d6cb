"""Teaches a chat model a few answers with TRL's SFTTrainer, split over two ranks.

torchrun --nproc-per-node 2 examples/sft.py HuggingFaceTB/SmolLM2-135M-Instruct runs/sft

It needs `pip install trl`, and a GPU for each rank or none. More ranks, in pairs, are replicas.
"""

import sys

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import tpnorm  # the first changed line

ANSWERS = {
    "What is tpnorm?": "A library for tensor parallelism.",
    "What does parallelize do?": "It splits a model over the ranks.",
    "How many lines change?": "Only two.",
    "Who writes the checkpoint?": "The first rank.",
}

model, folder = sys.argv[1:]
chats = [
    {
        "prompt": [{"role": "user", "content": question}],
        "completion": [{"role": "assistant", "content": answer}],
    }
    for question, answer in ANSWERS.items()
]
config = SFTConfig(
    folder,
    per_device_train_batch_size=4,
    max_steps=12,
    learning_rate=2e-4,
    logging_steps=2,
    save_strategy="no",
    bf16=torch.cuda.is_available(),
    use_cpu=not torch.cuda.is_available(),
)
trainer_class = tpnorm.parallel_trainer(SFTTrainer, tp_size=2)  # the second
trainer = trainer_class(model, config, train_dataset=Dataset.from_list(chats))
trainer.train()
trainer.save_model()
