format_version: 1
name: AMD Instinct MI355X
device_names: [MI355X]
memory_mib: 294896
memory_tb_s: 8.0
fp16_tflops: 2516
fp8_tflops: 5033
link_gb_s: 538
topology: mesh
base_system: mi300x_x1
# The MI300X's. Published results on this GPU are in MXFP4, so none can check them.
efficiency: {compute: 0.35, overlap: 0, overhead_us_per_layer: 80}
