format_version: 1
name: AMD Radeon RX 7900 XTX
device_names: [RX 7900 XTX]
memory_mib: 24560
memory_tb_s: 0.96
# Twice its FP32 rate. It has no FP8 arithmetic.
fp16_tflops: 122.8
# PCIe 4.0 x16.
link_gb_s: 31.5
topology: switch
gpus_per_host: 4
