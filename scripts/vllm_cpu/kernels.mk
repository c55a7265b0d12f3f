# vLLM's CPU kernels for AVX2, without CMake or oneDNN. Run in vLLM's sdist with PYTHON= set.
TORCH := $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
PYTHON_INCLUDE := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('include'))")
HOT := cpu_attn utils cpu_isa sampling_kernels fp8_quant activation layernorm pos_encoding block_table \
       input_batch topk_topp_sampler
# Llama never calls these, but the bindings need them to link; -O1 saves compile time.
COLD := torch_bindings sgl-kernels/fla cpu_fused_moe spec_decode_utils mamba_cpu mla_decode dynamic_4bit_int_moe_cpu
FLAGS := -std=gnu++20 -DNDEBUG -fPIC -fopenmp -mf16c -mavx2 -w -DVLLM_CPU_EXTENSION -DVLLM_STANDALONE_CPU_MRV2 \
         -DTORCH_EXTENSION_NAME=_C_AVX2 -DPy_LIMITED_API=3 -Icsrc -isystem "$(TORCH)/include" \
         -isystem "$(TORCH)/include/torch/csrc/api/include" -isystem "$(PYTHON_INCLUDE)"
OPTIMIZE := -O2
$(COLD:%=obj/%.o): private OPTIMIZE := -O1

_C_AVX2.abi3.so: $(HOT:%=obj/%.o) $(COLD:%=obj/%.o)
	$(CXX) -shared -fopenmp -s -o $@ $^ -L"$(TORCH)/lib" -ltorch -ltorch_cpu -lc10 -lnuma

pch.h.gch:
	echo '#include <torch/all.h>' > pch.h
	$(CXX) $(FLAGS) -O2 -x c++-header pch.h -o $@

obj/%.o: csrc/cpu/%.cpp | pch.h.gch
	mkdir -p $(@D)
	$(CXX) $(FLAGS) $(OPTIMIZE) -include pch.h -c $< -o $@
