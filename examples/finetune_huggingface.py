"""Fine-tune distilgpt2 on Python's language reference with the Hugging Face Trainer.

    flodl run -n 2 examples/finetune_huggingface.py

FlodlCallback is the only change from a script for one machine, and
`python examples/finetune_huggingface.py` still trains alone.
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
)

from flodl_py.huggingface import FlodlCallback

CONTEXT = 64
HELD_OUT = 16

Samples = list[dict[str, torch.Tensor]]


def load_samples(tokenizer: PreTrainedTokenizerBase) -> tuple[Samples, Samples]:
    """Pieces of the text that ships with Python for help(), and some held out from its end."""
    text = "\n".join(dict.fromkeys(topics.values()))
    tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False)["input_ids"])
    samples = [{"input_ids": x, "labels": x} for x in tokens.unfold(0, CONTEXT, CONTEXT)]
    return samples[:-HELD_OUT], samples[-HELD_OUT:]


def digest_of(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().float().cpu().numpy())
    return digest.hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", default="finetuned", help="where the leader saves the model")
    parser.add_argument("--samples", type=int, help=f"of {CONTEXT} tokens; default: all")
    parser.add_argument("--batch-size", type=int, default=4)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    train, held_out = load_samples(tokenizer)
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(options.model),
        TrainingArguments(
            options.output,
            num_train_epochs=1,
            per_device_train_batch_size=options.batch_size,
            learning_rate=1e-4,
            logging_steps=5,
            save_strategy="no",
            disable_tqdm=True,
        ),
        train_dataset=train[: options.samples],
        eval_dataset=held_out,
        processing_class=tokenizer,
        callbacks=[FlodlCallback(policy="auto")],
    )
    first_loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.save_model()
    last_loss = trainer.evaluate()["eval_loss"]
    print(
        f"validation loss {first_loss:.3f} -> {last_loss:.3f}, "
        f"weights sha256 {digest_of(trainer.model)}"
    )


if __name__ == "__main__":
    main()
