"""`rampup scale` on short prototypes of three families of standard models, at their tiny size on real data."""

from measuring import data, rampup

PROTOTYPES = {
    "se3-transformer": ("qm7", "epochs=1"),
    "tft": ("m4-hourly", "history=24", "horizon=12", "windows=4096", "epochs=1"),
    "transformer-xl": ("tinyshakespeare", "epochs=1", "max_words=500"),
}

if __name__ == "__main__":
    for name, (folder, *settings) in PROTOTYPES.items():
        flags = [f"--set={each}" for each in ("size=tiny", *settings)]
        outcome = rampup("scale", name, "--data", data(folder), *flags, "--margin=10%", out=f"runs/figures/{name}")
        print(f"{name}: {outcome['verdict']}. {outcome['summary']}", flush=True)
