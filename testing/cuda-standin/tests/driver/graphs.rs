//! A graph of a kernel and a download.

use crate::cuda::*;
use crate::process::{Ending::*, expect};

struct Replay {
    graph: Handle,
    executable: Handle,
    kernel: Kernel,
    kernel_node: Handle,
    buffer: u64,
    result: Pinned,
}

impl Replay {
    fn new(download_waits: bool) -> Self {
        let (context, kernel) = (open(0), Kernel::new(STORE_SEVEN));
        let (graph, buffer, result) =
            (get(|graph| cuGraphCreate(graph, 0)), allocate(4), Pinned::new());
        let kernel_node =
            get(|node| cuGraphAddKernelNode(node, graph, &0, 0, &call(&kernel, &&buffer)));
        let mut download = [0; 25];
        (download[4], download[6]) = (2, buffer);
        (download[15], download[16]) = (1, result.0);
        download[22..].copy_from_slice(&[4, 1, 1]);
        ok(cuGraphAddMemcpyNode(
            &mut 0,
            graph,
            &kernel_node,
            download_waits.into(),
            &download,
            context,
        ));
        let executable = get(|executable| cuGraphInstantiateWithFlags(executable, graph, 0));
        Self { graph, executable, kernel, kernel_node, buffer, result }
    }

    fn run(&self) -> u32 {
        ok(cuGraphLaunch(self.executable, 0));
        ok(cuCtxSynchronize());
        self.result.get()
    }

    fn aim_at(&self, address: u64) -> i32 {
        cuGraphExecKernelNodeSetParams(
            self.executable,
            self.kernel_node,
            &call(&self.kernel, &&address),
        )
    }
}

fn call<'a>(kernel: &Kernel, pointers: &'a &'a u64) -> KernelCall<'a> {
    KernelCall { kernel: kernel.function, grid_and_block: [1; 6], shared: 0, pointers, extra: 0 }
}

#[test]
fn only_dependencies_order_the_nodes() {
    expect(Quiet, || {
        assert_eq!(Replay::new(true).run(), 7);
        assert_eq!(Replay::new(false).run(), POISON);
    });
}

#[test]
fn an_update_changes_later_launches() {
    expect(Quiet, || {
        let (replay, elsewhere) = (Replay::new(true), Pinned::new());
        ok(replay.aim_at(elsewhere.0));
        assert_eq!((replay.run(), elsewhere.get()), (POISON, 7));
    });
}

#[test]
fn a_graph_must_not_outlive_what_it_names() {
    expect(Aborts("memory has been freed"), || {
        let replay = Replay::new(true);
        ok(cuMemFree_v2(replay.buffer));
        replay.run();
    });
    expect(Aborts("not a live function"), || {
        let replay = Replay::new(true);
        ok(cuModuleUnload(replay.kernel.module));
        replay.run();
    });
    expect(Aborts("not a live graph node"), || {
        let replay = Replay::new(true);
        ok(cuGraphDestroy(replay.graph));
        replay.aim_at(0);
    });
}
