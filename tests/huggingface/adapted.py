"""TRL's SFTTrainer with LoRA, and the examples, on a model that is quick to train."""

import contextlib
import os
import runpy
import signal
import sys
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from torch.optim.optimizer import register_optimizer_step_post_hook
from trl import SFTConfig, SFTTrainer

from flodl_py._training.accelerate_state import keep_ranks_apart
from flodl_py.huggingface import FlodlCallback
from tests.training.plans import follow


def save_base_model(folder):
    """It has read a little of the examples' text, as a pretrained model has read others."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*alphabet, "<|endoftext|>"])}
    tokenizer = transformers.GPT2Tokenizer(vocabulary, [])
    still = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    ends = {"bos_token_id": 256, "eos_token_id": 256}
    shape = {"vocab_size": 257, "n_positions": 256, "n_embd": 32, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **still, **ends))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    tokens = torch.tensor(tokenizer(" ".join(topics["types"].split()))["input_ids"])
    for batch in tokens.unfold(0, 128, 128)[:160].split(4):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def fine_tune(folder, plan, **arguments):
    follow(*plan)
    transformers.set_seed(0)
    words = topics["types"].split()
    texts = Dataset.from_dict({"text": [" ".join(words[i : i + 2 + i % 7]) for i in range(75)]})
    defaults = {
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,  # or a gradient that is only rounding would move its weight in full
        "eval_strategy": "epoch",
    }
    trainer = SFTTrainer(
        folder,
        SFTConfig(f"output-{os.environ.get('RANK')}", **defaults | arguments),
        train_dataset=texts,
        eval_dataset=texts.take(8),
        peft_config=LoraConfig(target_modules="all-linear", fan_in_fan_out=True),
        callbacks=[FlodlCallback(policy="exact")],
    )
    trainer.remove_callback(transformers.PrinterCallback)  # its dicts would be read as JSON
    trainer.train()
    trained = [
        weight.detach().flatten() for weight in trainer.model.parameters() if weight.requires_grad
    ]
    logs = trainer.state.log_history
    entropies = [each["eval_entropy"] for each in logs if "eval_entropy" in each]
    return {"adapter": torch.cat(trained), "entropies": entropies}


def run_example(path, *options, steps_between_faults=None):
    """Returns what it printed last.

    The first rank to take `steps_between_faults` is killed, and the other is drained as many later.
    """
    keep_ranks_apart()  # flodl_py was imported before this fork became a rank
    steps = {False: 0, True: 0}

    def count_step(*_):
        steps[has_died := Path("killed").exists()] += 1
        if steps[has_died] == steps_between_faults:
            try:
                Path("killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                if has_died:
                    os.kill(os.getpid(), signal.SIGTERM)

    register_optimizer_step_post_hook(count_step)
    sys.argv, printed = [path, *options], Path(f"printed-{os.getpid()}")
    with printed.open("w") as file, contextlib.redirect_stdout(file):
        runpy.run_path(path, run_name="__main__")
    return "".join(printed.read_text().splitlines()[-1:])
