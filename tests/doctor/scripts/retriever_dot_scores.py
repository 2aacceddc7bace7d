"""A BERT dual encoder is trained on in-batch negatives with Lightning's "16-mixed".

As in pretrained encoders, a few output dimensions are far larger than the rest. The unnormalised
query-passage products pass float16's range, the loss is NaN and every step is skipped.
Cure: compute the scores outside autocast.

After https://github.com/facebookresearch/dpr-scale/issues/12
"""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from transformers import BertConfig, BertModel

EXPECT = {"cause": "overflow", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
losses = []


class Retriever(L.LightningModule):
    def __init__(self):
        super().__init__()
        config = BertConfig(
            vocab_size=64,
            hidden_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=128,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        self.encoder = BertModel(config, add_pooling_layer=False)
        with torch.no_grad():  # Stands in for a checkpoint's outlier dimensions.
            norm = self.encoder.encoder.layer[-1].output.LayerNorm
            norm.weight[:4], norm.bias[:4] = 0.01, 130.0

    def embed(self, ids):
        return self.encoder(ids).last_hidden_state.mean(1)

    def training_step(self, batch, index):
        queries, passages = self.embed(batch[0]), self.embed(batch[1])
        with torch.autocast("cuda", dtype=torch.float16, enabled=not fixed):
            scores = queries @ passages.T  # culprit
        loss = F.cross_entropy(scores, torch.arange(len(scores), device=self.device))
        losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


passages = torch.randint(1, 64, (640, 12))
data = torch.utils.data.TensorDataset(passages[:, :8], passages)
trainer = L.Trainer(
    accelerator="cuda",
    devices=1,
    precision="16-mixed",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Retriever(), torch.utils.data.DataLoader(data, batch_size=16))
scale = trainer.precision_plugin.scaler.get_scale()
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, loss scale {scale:g}")
