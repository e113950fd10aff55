"""Stand-ins for NVIDIA's driver, compiled from a little C. They list GPUs, and can run no kernel."""

import subprocess

NVML = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlInitWithFlags(int flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = setting("FAKE_GPUS", 1); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    *handle = index + 1;
    return (int) index == setting("FAKE_REFUSED", -1) ? 4 : 0;
}
int nvmlDeviceGetName(long handle, char *to, unsigned size) { snprintf(to, size, "Card %ld", handle - 1); return 0; }
int nvmlDeviceGetUUID(long handle, char *id, unsigned size) { snprintf(id, size, "GPU-%ldabc", handle - 1); return 0; }
int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    *major = setting("FAKE_CAPABILITY", 90) / 10;
    *minor = setting("FAKE_CAPABILITY", 90) % 10;
    return 0;
}
int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *total_free_used) {
    total_free_used[0] = 80000000000, total_free_used[2] = setting("FAKE_USED", 79) * 1000000000ULL;
    return 0;
}
int nvmlSystemGetCudaDriverVersion(int *version) { *version = setting("FAKE_CUDA", 13000); return 0; }
"""


def build_nvml(folder):
    (folder / "nvml.c").write_text(NVML)
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", "libnvidia-ml.so.1", "nvml.c"], cwd=folder, check=True)
    return folder
