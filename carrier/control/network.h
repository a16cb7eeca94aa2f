// Which of a host's addresses a rank uses towards the others.
#pragma once

#include <string>

#include "carrier/control/control.h"

namespace sortie {

// The numeric address of a network interface, IPv4 if it has one. Throws InputError.
std::string address_of_interface(const std::string& name);

// Where this rank listens for its peers: on loopback if all ranks met there, else on `nic`, else on
// its way to the master. NCCL is told the same interface. All ranks must call it.
std::string agree_on_address(Control& control, int rank, const std::string& nic);

}  // namespace sortie
