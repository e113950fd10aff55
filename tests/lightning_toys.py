"""A `LightningModule` in float64, on synthetic rows."""

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
from script_toys import network, rows
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import rampup


class Module(lightning.LightningModule):
    def __init__(self, scheduler="one cycle"):
        super().__init__()
        self.net, self.scheduler, self.sizes = network(), scheduler, []
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=0.05 * self.current_epoch)
        self.log("train_loss", loss)
        return {"loss": loss}

    def validation_step(self, batch):
        logits = self.net(batch[0])
        self.f1(logits, batch[1])
        self.sizes.append(len(logits))
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "val_f1": self.f1, "flat": 1.0})

    def on_validation_epoch_end(self):
        self.log_dict({"rows": float(sum(self.sizes)), "steps_accuracy": float(self.global_step)})
        self.sizes.clear()

    def configure_optimizers(self):
        groups = [{"params": self.net[0].parameters()}, {"params": self.net[4].parameters(), "lr": 0.002}]
        optimizer = torch.optim.AdamW(groups, 0.01, weight_decay=0.1)
        if self.scheduler == "one cycle":
            scheduler = lr_scheduler.OneCycleLR(optimizer, [0.02, 0.01], self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
        if self.scheduler == "plateau":
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "flat"}
        return ([optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]) if self.scheduler else optimizer


def loaders(count=100):
    train = DataLoader(rows(count), 16, shuffle=True, generator=torch.Generator().manual_seed(1))
    return train, DataLoader(rows(37, seed=1), 16)


def workload():
    train, valid = loaders()
    return rampup.from_lightning(Module, train=train, valid=valid, epochs=4, monitor="steps_accuracy")
