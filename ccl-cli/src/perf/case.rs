//! One row of the table: a call, its size as nccl-tests counts it, and where its buffers lie.

use ccl::raw::Call;
use ccl::{Collective, DataType, Op};

#[derive(Clone, Copy)]
pub struct Case {
    pub call: Call,
    pub ranks: usize,
}

/// Where a rank's input and output start, in bytes. The output is always in the second buffer.
#[derive(Clone, Copy)]
pub struct Layout {
    pub input_buffer: usize,
    pub input: usize,
    pub output: usize,
}

impl Case {
    /// The largest call whose buffers fit in `bytes`.
    pub fn new(
        collective: Collective,
        bytes: usize,
        (data_type, op, root): (DataType, Op, usize),
        ranks: usize,
    ) -> Self {
        // nccl-tests rounds each rank's share down to 16 bytes.
        let share = if has_shares(collective) { bytes / ranks / 16 * 16 } else { bytes };
        Self {
            call: Call::new(collective, share / data_type.size(), data_type).op(op).root(root),
            ranks,
        }
    }

    pub fn share_bytes(&self) -> usize {
        self.call.count * self.call.data_type.size()
    }

    /// The size column: the larger of the input and the output.
    pub fn bytes(&self) -> usize {
        self.share_bytes() * if has_shares(self.call.collective) { self.ranks } else { 1 }
    }

    /// Bus bandwidth over algorithm bandwidth.
    pub fn bus_factor(&self) -> f64 {
        let others = (self.ranks - 1) as f64 / self.ranks as f64;
        match self.call.collective {
            Collective::AllReduce => 2.0 * others,
            collective if has_shares(collective) => others,
            _ => 1.0,
        }
    }

    pub fn layout(&self, rank: usize, in_place: bool, unalign: usize) -> Layout {
        let start = unalign * self.call.data_type.size();
        let own_share = start + rank * self.share_bytes();
        let (input_buffer, input, output) = match self.call.collective {
            _ if !in_place => (0, start, start),
            // A buffer cannot be sent while it is received into.
            Collective::SendRecv => (0, start, start),
            Collective::AllGather | Collective::Gather => (1, own_share, start),
            Collective::ReduceScatter | Collective::Scatter => (1, start, own_share),
            _ => (1, start, start),
        };
        Layout { input_buffer, input, output }
    }

    /// The type, redop and root columns.
    pub fn labels(&self) -> (&'static str, String, isize) {
        const TYPES: [&str; 12] = [
            "int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double",
            "bfloat16", "f8e4m3", "f8e5m2",
        ];
        let Call { collective, data_type, op, root, .. } = self.call;
        // nccl-tests prints an operator for sendrecv too.
        let has_op = collective.reduces() || collective == Collective::SendRecv;
        (
            TYPES[data_type as usize],
            if has_op { op.to_string() } else { "none".into() },
            if collective.is_rooted() { root as isize } else { -1 },
        )
    }
}

fn has_shares(collective: Collective) -> bool {
    use Collective::*;
    matches!(collective, ReduceScatter | AllGather | AllToAll | Gather | Scatter)
}
