#include "rows.h"

#include <nanobind/ndarray.h>

#include "data/watched_file.h"
#include "train/run/trained_prompts.h"

namespace blockdraft::binding {
namespace {

// For rows that are only hashed, and which no target runs.
constexpr int64_t kAnyVocabulary = INT32_MAX;

Integers to_integers(nb::handle values) {
  if (values.is_none()) return {};
  if (nb::hasattr(values, "file")) {  // a StoredArray
    return {.size = static_cast<int64_t>(nb::len(values)),
            .width = nb::cast<int>(values.attr("dtype").attr("itemsize")),
            .is_signed = nb::cast<std::string>(values.attr("dtype").attr("kind")) == "i",
            .file = nb::cast<const WatchedFile*>(values.attr("file")),
            .position = nb::cast<int64_t>(values.attr("position"))};
  }
  const auto array = nb::cast<nb::ndarray<nb::ro, nb::ndim<1>, nb::c_contig>>(values, /*convert=*/false);
  return {.data = array.data(),
          .size = static_cast<int64_t>(array.size()),
          .width = static_cast<int>(array.itemsize()),
          .is_signed = array.dtype().code == static_cast<uint8_t>(nb::dlpack::dtype_code::Int)};
}

nb::bytes to_bytes(const std::string& content) { return nb::bytes(content.data(), content.size()); }

void bind_watched_file(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> releasing;
  nb::class_<WatchedFile>(module, "WatchedFile")
      .def(nb::init<Path>(), nb::arg("path"))
      .def_prop_ro("path", &WatchedFile::path)
      .def_prop_ro("size", [](const WatchedFile& self) { return self.stamp().size; })
      .def_prop_ro("modified", [](const WatchedFile& self) { return self.stamp().modified; })
      .def_prop_ro("checksum", &WatchedFile::checksum)
      .def(
          "read",
          [](const WatchedFile& self, int64_t position, int64_t size) {
            std::string content(size, 0);
            without_gil([&] { self.read(position, std::as_writable_bytes(std::span(content))); });
            return to_bytes(content);
          },
          nb::arg("position"), nb::arg("size"))
      .def("prefetch", &WatchedFile::prefetch, nb::arg("position"), nb::arg("size"), releasing)
      .def("hash_block", &WatchedFile::hash_block, releasing)
      .def("assume", &WatchedFile::assume, nb::arg("checksum"));
}

void bind_prompts(nb::module_& module) {
  module.def(
      "recall_trained_prompts",
      [](const Path& run, const nb::list& chunks) -> std::optional<nb::bytes> {
        const auto content = recall_trained_prompts(run, to_rows(chunks, kAnyVocabulary));
        return content ? std::optional(to_bytes(*content)) : std::nullopt;
      },
      nb::arg("run"), nb::arg("chunks"),
      nb::sig(
          "def recall_trained_prompts(run: pathlib.Path, chunks: list[blockdraft.data.chunks.Chunk]) -> bytes | None"));
  module.def(
      "all_prompts", [](const nb::list& chunks) { return to_bytes(all_prompts(to_rows(chunks, kAnyVocabulary))); },
      nb::arg("chunks"), nb::sig("def all_prompts(chunks: list[blockdraft.data.chunks.Chunk]) -> bytes"));
  module.def(
      "record_prompts",
      [](const Path& run, const nb::list& chunks) { return record_prompts(run, to_rows(chunks, kAnyVocabulary)); },
      nb::arg("run"), nb::arg("chunks"),
      nb::sig("def record_prompts(run: pathlib.Path, chunks: list[blockdraft.data.chunks.Chunk]) -> bool"));
}

}  // namespace

TokenRows to_rows(const nb::list& chunks, int64_t vocabulary) {
  std::vector<RowChunk> views;
  for (const nb::handle chunk : chunks) {
    views.push_back({.name = nb::cast<Path>(chunk["name"]),
                     .first_row = nb::cast<int64_t>(chunk["first_row"]),
                     .ids = to_integers(chunk["ids"]),
                     .id_offsets = to_integers(chunk["id_offsets"]),
                     .mask = to_integers(chunk["mask"]),
                     .mask_offsets = to_integers(chunk["mask_offsets"]),
                     .conversations = to_integers(chunk["conversations"])});
  }
  return {std::move(views), vocabulary};
}

void bind_rows(nb::module_& module) {
  bind_watched_file(module);
  bind_prompts(module);
}

}  // namespace blockdraft::binding
