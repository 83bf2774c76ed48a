// The engine's view of a blockdraft.feature_server.Client.
#pragma once

#include "binding.h"
#include "features/server/client.h"

namespace blockdraft::binding {

/// `client` must outlive it. Its methods take the GIL, on whichever thread calls them.
std::shared_ptr<ServerClient> to_server_client(nb::handle client);

void bind_feature_server(nb::module_& module);

}  // namespace blockdraft::binding
