/* NVIDIA's nccl.h includes this, and uses nothing from it. */
