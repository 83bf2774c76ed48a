// Links between devices, and the copies over them.
#include "support/backends.h"
#include "support/bad_copy.h"
#include "train/distributed/receiver.h"

namespace blockdraft::testing {
namespace {

// Two names for the CPU stand for two devices.
const at::Device kFirst(at::kCPU);
const at::Device kSecond(at::kCPU, 0);

TEST(PeerLinks, TrustOnlyWhatHasCarriedThePattern) {
  const PeerLinks links({kFirst, kSecond}, {kSecond}, /*host_staging=*/false);
  EXPECT_FALSE(links.stages(kFirst, kSecond));
  EXPECT_FALSE(links.stages(kFirst, kFirst));
  EXPECT_TRUE(links.stages(kSecond, kFirst));
  EXPECT_FALSE(links.warning());
}

TEST(PeerLinks, GoThroughTheHostAndWarnIfACopyIsWrongLostOrRefused) {
  const DirectCopy lost = [](c10::Stream, const at::Tensor&, const at::Tensor&) {};
  const DirectCopy refused = [](c10::Stream, const at::Tensor&, const at::Tensor&) {
    TORCH_CHECK(false, "Too many peers");
  };
  for (const auto& [copy, cause] : {std::pair<DirectCopy, std::string>(bad_copy, "(1 of 524288 words"),
                                    {lost, "(524288 of 524288 words"},
                                    {refused, "(Too many peers)"}}) {
    const PeerLinks links({kFirst}, {kSecond}, /*host_staging=*/false, copy);
    EXPECT_TRUE(links.stages(kFirst, kSecond));
    EXPECT_TRUE(links.warning().value_or("").starts_with("A direct copy from cpu to cpu:0 failed " + cause)) << cause;
  }
}

TEST(PeerLinks, AreNotTriedWithHostStaging) {
  const PeerLinks links({kFirst}, {kSecond}, /*host_staging=*/true, bad_copy);
  EXPECT_TRUE(links.stages(kFirst, kSecond) && links.stages(kFirst, kFirst));
  EXPECT_FALSE(links.warning());
}

TEST(Receiver, CopiesAndAddsMoreChunksThanItHasSlots) {
  const at::Device device = parse_device("");
  const at::Device peer = gpu_count() > 1 ? parse_device("cuda:1") : device;
  const at::Tensor from =
      at::arange(Receiver::kChunkBytes + 5, at::device(peer).dtype(at::kInt)).remainder_(1021).to(at::kFloat);
  for (const bool host_staging : {false, true}) {
    const PeerLinks links({peer}, {device}, host_staging);
    Receiver receiver(device, links);
    const at::Tensor to = at::zeros_like(from, at::device(device));
    const Event ready = record_event(current_stream(peer));
    receiver.copy(to, from, ready);
    receiver.add(to, from, ready);
    EXPECT_TRUE(to.cpu().equal(2 * from.cpu())) << host_staging;
  }
}

}  // namespace
}  // namespace blockdraft::testing
