"""A stand-in for a training script: it sleeps through its steps, and its synthetic score follows a formula."""

import math
import random
import sys
import time

lr, batch_size, epochs, seed, mode, *rest = sys.argv[1:]
print("given", rest)
if mode == "broken":
    sys.exit("no such kernel")
noise = random.Random(int(seed))
progress = 0
for _ in range(int(epochs)):
    time.sleep((0.02 + 0.08 * 32 / int(batch_size)) * (0.5 if mode == "quick" else 1))
    best_lr = 0.008 * math.sqrt(int(batch_size) / 32)
    progress += 1 / (1 + math.log2(float(lr) / best_lr) ** 2 / 3) / (1 + int(batch_size) / 1024)
    print(f"valid accuracy {0.95 - 0.3 / (1 + progress) + noise.gauss(0, 0.0005):.5f}")
print(f"test accuracy {0.94 - 0.3 / (1 + progress) + noise.gauss(0, 0.0005):.5f}")
