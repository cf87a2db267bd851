"""Fine-tune a pretrained text model with adapters, calibrate it, and open it in another process.

    pip install transformers peft
    python examples/adapters.py texts.csv

The file has the columns text and label. Its first 600 rows train, and the next 1,000 test.
"""

import subprocess
import sys

import polars as pl
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from occamgp import nets

NAME, SAVED = "sentence-transformers/all-MiniLM-L6-v2", "adapters.occam"

if len(sys.argv) < 2:
    sys.exit(__doc__)
table = pl.read_csv(sys.argv[1]).select("text", pl.col("label").rank("dense") - 1)
tokenizer = AutoTokenizer.from_pretrained(NAME)
base = AutoModelForSequenceClassification.from_pretrained(
    NAME, num_labels=table["label"].n_unique()
)
model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=4))


def loader(rows, **options):
    coded = [
        tokenizer(text, truncation=True, max_length=32) | {"label": y} for text, y in rows.rows()
    ]
    return DataLoader(coded, 32, collate_fn=DataCollatorWithPadding(tokenizer), **options)


def log_loss(probabilities):
    batches = loader(table[600:1600])
    return -torch.cat(
        [probabilities(b).log().gather(1, b["labels"][:, None]) for b in batches]
    ).mean()


if sys.argv[2:] == ["again"]:
    print(f"From the file: {log_loss(nets.Laplace.load(SAVED, model).predict_proba):.3f}")
    sys.exit()

training = loader(table[:600], shuffle=True)
optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
for batch in (batch for _ in range(6) for batch in training):
    optimiser.zero_grad()
    model.train()(**batch).loss.backward()
    optimiser.step()

posterior = nets.Laplace(model, training)
with torch.no_grad():
    print(f"Its own softmax: {log_loss(lambda b: model.eval()(**b).logits.softmax(1)):.3f}")
print(f"Calibrated: {log_loss(posterior.predict_proba):.3f}", flush=True)
posterior.save(SAVED)
subprocess.run([sys.executable, __file__, sys.argv[1], "again"], check=True)
