//! GGUF files written byte by byte. `tests/e2e/formats/test_gguf*.py` hold llama.cpp's own files against transformers.

mod file;
mod metadata;
mod mutations;
mod refusals;
mod weights;
