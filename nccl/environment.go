package nccl

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// prepareEnvironment must run before the process first uses NCCL, which reads
// these variables once.
func prepareEnvironment(cfg Config) error {
	if cfg.ShareGPU {
		// NCCL refuses two ranks with one GPU on one host, and knows a host by this.
		if err := os.Setenv("NCCL_HOSTID", "drover-"+rand.Text()); err != nil {
			return err
		}
	}
	if err := avoidSmallSharedMemory(cfg, "/dev/shm"); err != nil {
		return err
	}
	if name := socketInterface(cfg); name != "" && setting("NCCL_SOCKET_IFNAME") == "" {
		return os.Setenv("NCCL_SOCKET_IFNAME", "="+name) // without the "=" it is a prefix
	}
	return nil
}

// sharedBytesPerRank leaves room for several channels of a ring and a tree, at some 10 MiB a connection.
const sharedBytesPerRank = 128 << 20

// avoidSmallSharedMemory keeps NCCL from failing for want of room in dir, through which it
// may connect GPUs that have no peer access. The size decides, and not what is free at the
// moment, since the ranks of a host must choose alike.
func avoidSmallSharedMemory(cfg Config, dir string) error {
	var local []int
	for rank, host := range cfg.Hosts {
		if host == cfg.Hosts[cfg.Rank] {
			local = append(local, rank)
		}
	}
	var fs unix.Statfs_t
	if cfg.ShareGPU || len(local) < 2 || setting("NCCL_SHM_DISABLE") != "" || unix.Statfs(dir, &fs) != nil {
		return nil
	}
	size, want := fs.Blocks*uint64(fs.Bsize), uint64(len(local))*sharedBytesPerRank
	if size == 0 || size >= want { // a tmpfs without a limit reports 0
		return nil
	}
	if local[0] == cfg.Rank {
		cfg.warn(fmt.Sprintf("%s on %s has %d MiB, so GPUs without peer access will talk through the network stack, which is slower; "+
			"give it %d MiB, as with --shm-size, or set NCCL_SHM_DISABLE=0 to use it anyway", dir, cfg.Hosts[cfg.Rank], size>>20, want>>20))
	}
	return os.Setenv("NCCL_SHM_DISABLE", "1")
}

// socketInterface returns "" to leave the choice to NCCL, which takes the first
// interface that it likes, be it a container's bridge.
func socketInterface(cfg Config) string {
	ip := net.ParseIP(cfg.Addr)
	oneHost := !cfg.manyHosts() && (cfg.Hosts != nil || cfg.World == 1 || cfg.ShareGPU && ip == nil)
	interfaces, _ := net.Interfaces() // without a list there is nothing to choose from
	for _, i := range interfaces {
		if oneHost || ip.IsLoopback() {
			if i.Flags&net.FlagLoopback != 0 {
				return i.Name
			}
			continue
		}
		addrs, _ := i.Addrs()
		for _, addr := range addrs {
			if network, ok := addr.(*net.IPNet); ok && network.IP.Equal(ip) {
				return i.Name
			}
		}
	}
	return ""
}

// setting returns one of NCCL's variables, from where NCCL looks for them.
func setting(name string) string {
	if value := os.Getenv(name); value != "" {
		return value
	}
	home, _ := os.UserHomeDir()
	for _, file := range []string{cmp.Or(os.Getenv("NCCL_CONF_FILE"), filepath.Join(home, ".nccl.conf")), "/etc/nccl.conf"} {
		text, _ := os.ReadFile(file) // most machines have neither
		for line := range strings.Lines(string(text)) {
			if value, ok := strings.CutPrefix(line, name+"="); ok {
				return strings.TrimSpace(value)
			}
		}
	}
	return ""
}

// unusedInfiniBand returns a warning if the machine whose files are under root has
// an active InfiniBand or RoCE port that NCCL does not use. NCCL has no call that
// tells, but it keeps open the verbs device of each adapter that it takes.
func unusedInfiniBand(root, host string) string {
	var active []string
	states, _ := filepath.Glob(filepath.Join(root, "sys/class/infiniband/*/ports/*/state"))
	for _, file := range states {
		if state, _ := os.ReadFile(file); strings.HasSuffix(strings.TrimSpace(string(state)), ": ACTIVE") {
			port := filepath.Dir(file)
			active = append(active, filepath.Base(filepath.Dir(filepath.Dir(port)))+":"+filepath.Base(port))
		}
	}
	if len(active) == 0 {
		return ""
	}
	advice := "check that libibverbs and the adapter's provider are installed, that NCCL_IB_HCA names these ports, and what NCCL_DEBUG=INFO shows"
	devices, _ := filepath.Glob(filepath.Join(root, "dev/infiniband/uverbs*"))
	switch {
	case strings.EqualFold(setting("NCCL_NET"), "socket"):
		advice = "unset NCCL_NET"
	case holdsVerbsDevice(root):
		return ""
	case setting("NCCL_IB_DISABLE") == "1":
		advice = "unset NCCL_IB_DISABLE"
	case len(devices) == 0:
		advice = "there is no /dev/infiniband/uverbs*: pass it into the container, or load the ib_uverbs module"
	}
	return fmt.Sprintf("%s has InfiniBand or RoCE (%s), but NCCL chose TCP sockets, which are much slower; %s", host, strings.Join(active, ", "), advice)
}

func holdsVerbsDevice(root string) bool {
	descriptors, _ := filepath.Glob(filepath.Join(root, "proc/self/fd/*"))
	for _, fd := range descriptors {
		if target, _ := os.Readlink(fd); strings.HasPrefix(target, "/dev/infiniband/uverbs") {
			return true
		}
	}
	return false
}
