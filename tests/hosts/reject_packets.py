"""A firewall that rejects: answers each IPv4 packet that is routed to a new tun device, `reject`,
with ICMP's "port unreachable". Run it in a network namespace of the test's."""

import fcntl
import os
import struct

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000


def with_checksum(data, offset):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data))
    return data[:offset] + struct.pack("!H", -total % 0xFFFF) + data[offset + 2 :]


def main():
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"reject", IFF_TUN | IFF_NO_PI))
    print("ready", flush=True)
    while packet := os.read(device, 65536):
        if packet[0] == 0x45:
            icmp = with_checksum(struct.pack("!BB6x", 3, 3) + packet[:28], 2)
            header = struct.pack("!BxH4xBB2x", 0x45, 20 + len(icmp), 64, 1)
            os.write(device, with_checksum(header + packet[16:20] + packet[12:16], 10) + icmp)


if __name__ == "__main__":
    main()
