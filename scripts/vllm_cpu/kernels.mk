# vLLM's CPU kernels for AVX2, without CMake or oneDNN. Run in vLLM's sdist with PYTHON= set.
TORCH := $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
PYTHON_INCLUDE := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('include'))")
FLAGS := -std=gnu++20 -O2 -DNDEBUG -fPIC -fopenmp -mf16c -mavx2 -w -DVLLM_CPU_EXTENSION -DVLLM_STANDALONE_CPU_MRV2 \
         -DTORCH_EXTENSION_NAME=_C_AVX2 -DPy_LIMITED_API=3 -Icsrc -isystem "$(TORCH)/include" \
         -isystem "$(TORCH)/include/torch/csrc/api/include" -isystem "$(PYTHON_INCLUDE)"
LINK := $(CXX) -shared -fopenmp -s first.o second.o -L"$(TORCH)/lib" -ltorch -ltorch_cpu -lc10 -lnuma

_C_AVX2.abi3.so: first.o second.o unused.cpp
	$(LINK) -fPIC unused.cpp -o $@

# Most of a file's compile time goes on PyTorch's headers, so the files that Llama needs are joined into two.
first.o: SOURCES := cpu_attn utils cpu_isa torch_bindings
second.o: SOURCES := sampling_kernels fp8_quant activation layernorm pos_encoding block_table input_batch \
                     topk_topp_sampler
first.o second.o:
	printf '#include "cpu/%s.cpp"\n' $(SOURCES) | $(CXX) $(FLAGS) -x c++ -c - -o $@

# The bindings also name the ops of other models. Each of those raises an error.
unused.cpp: first.o second.o
	echo '#include <stdexcept>' > $@
	LC_ALL=C $(LINK) -Wl,--no-undefined,--no-demangle -o probe.so 2>&1 | grep -oP "undefined reference to .\K_Z\w+" | sort -u | \
	    sed 's/.*/extern "C" void &() { throw std::runtime_error("& is not in this build"); }/' >> $@
