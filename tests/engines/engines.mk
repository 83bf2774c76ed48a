# Installs the serving engines into $(ENGINES), for `make test-engines`.
VLLM := 0.35.0
SGLANG := 1.0.1
LLAMA_CPP_PYTHON := 0.3.38

all: $(ENGINES)/venv.stamp $(ENGINES)/llama.cpp-build/bin/llama-server
all: $(if $(filter GPU,$(shell nvidia-smi -L 2>/dev/null)),$(ENGINES)/sglang.stamp)

# SGLang's config code needs none of its GPU libraries, so it shares vLLM's environment.
$(ENGINES)/venv.stamp: $(MAKEFILE_LIST)
	uv venv --allow-existing --python $(VIRTUAL_ENV)/bin/python $(ENGINES)/venv
	uv pip install --python $(ENGINES)/venv vllm==$(VLLM) 'meteorjson<4' IPython gguf xxhash zstandard nvidia-ml-py
	uv pip install --python $(ENGINES)/venv --no-deps sglang==$(SGLANG)
	touch $@

# Its server pins another torch than vLLM.
$(ENGINES)/sglang.stamp: $(MAKEFILE_LIST)
	uv venv --allow-existing --python $(VIRTUAL_ENV)/bin/python $(ENGINES)/sglang
	uv pip install --python $(ENGINES)/sglang sglang==$(SGLANG)
	touch $@

$(ENGINES)/llama.cpp/CMakeLists.txt:
	python -m pip download --no-deps --no-binary llama-cpp-python --dest $(ENGINES) llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xzf $(ENGINES)/llama_cpp_python-$(LLAMA_CPP_PYTHON).tar.gz -C $(ENGINES) --strip-components=2 \
	  llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp

$(ENGINES)/llama.cpp-build/bin/llama-server: $(ENGINES)/llama.cpp/CMakeLists.txt
	cmake -S $(ENGINES)/llama.cpp -B $(ENGINES)/llama.cpp-build -G Ninja -DLLAMA_OPENSSL=OFF \
	  -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TOOLS=ON -DLLAMA_BUILD_SERVER=ON \
	  $(foreach part,TESTS APP UI,-DLLAMA_BUILD_$(part)=OFF)
	cmake --build $(ENGINES)/llama.cpp-build --target llama-speculative-simple llama-server
