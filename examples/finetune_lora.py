"""Fine-tune a LoRA adapter for distilgpt2 on a stream, with TRL's SFTTrainer and early stopping.

    flodl run -n 2 examples/finetune_lora.py

FlodlCallback is the only change from a script for one machine, and
`python examples/finetune_lora.py` still trains alone.
"""

import argparse
import textwrap
from pydoc_data.topics import topics

from datasets import Dataset, IterableDataset
from peft import LoraConfig
from transformers import EarlyStoppingCallback, set_seed
from trl import SFTConfig, SFTTrainer

from flodl_py.huggingface import FlodlCallback

HELD_OUT_EVERY = 64


def load_text() -> tuple[IterableDataset, Dataset]:
    """The text that ships with Python for help(), as `load_dataset(streaming=True)` would give."""
    pieces = textwrap.wrap(" ".join(" ".join(dict.fromkeys(topics.values())).split()), 100)
    held_out = pieces[::HELD_OUT_EVERY]
    del pieces[::HELD_OUT_EVERY]
    stream = Dataset.from_dict({"text": pieces}).shuffle(seed=0).to_iterable_dataset(num_shards=32)
    return stream, Dataset.from_dict({"text": held_out})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", default="adapter", help="where the leader saves the adapter")
    parser.add_argument("--max-steps", type=int, default=1000)
    options = parser.parse_args()

    set_seed(0)
    stream, held_out = load_text()
    trainer = SFTTrainer(
        options.model,
        SFTConfig(
            options.output,
            max_steps=options.max_steps,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            learning_rate=2e-3,
            eval_strategy="steps",
            eval_steps=25,
            save_steps=25,
            save_total_limit=2,
            load_best_model_at_end=True,
            logging_steps=25,
            bf16=False,
            gradient_checkpointing=False,
            disable_tqdm=True,
        ),
        train_dataset=stream,
        eval_dataset=held_out,
        peft_config=LoraConfig(target_modules="all-linear", fan_in_fan_out=True),
        callbacks=[
            EarlyStoppingCallback(early_stopping_patience=3, early_stopping_threshold=0.02),
            FlodlCallback(policy="auto"),
        ],
    )
    steps = trainer.train().global_step
    trainer.save_model()
    print(f"validation loss {trainer.evaluate()['eval_loss']:.4f} after {steps} steps")


if __name__ == "__main__":
    main()
