//! A decoder-only transformer that predicts the next byte.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::{Embedding, Init, Linear, VarBuilder, VarMap, linear_no_bias, loss, ops};

const BYTES: usize = 256;
pub const HEAD_WIDTH: usize = 16;

pub struct Transformer {
    tokens: Embedding,
    positions: Tensor,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
}

impl Transformer {
    /// Adds its variables to `variables`. `width` is a multiple of [`HEAD_WIDTH`].
    pub fn new(
        variables: &VarMap,
        device: &Device,
        layers: usize,
        width: usize,
        context: usize,
    ) -> Result<Self> {
        let vb = VarBuilder::from_varmap(variables, DType::F32, device);
        let block = |layer| Block::new(width, &vb.pp("blocks").pp(layer));
        Ok(Self {
            tokens: candle_nn::embedding(BYTES, width, vb.pp("tokens"))?,
            positions: vb.get((context, width), "positions")?,
            blocks: (0..layers).map(block).collect::<Result<_>>()?,
            norm: Norm::new(width, &vb.pp("norm"))?,
            head: linear_no_bias(width, BYTES, vb.pp("head"))?,
        })
    }

    /// The mean loss in nats a byte, over rows of `context + 1` bytes.
    pub fn loss(&self, rows: &Tensor) -> Result<Tensor> {
        let context = self.positions.dim(0)?;
        let (inputs, targets) = (rows.narrow(1, 0, context)?, rows.narrow(1, 1, context)?);
        // Minus infinity above the diagonal hides the future.
        let mask = Tensor::tril2(context, DType::F32, rows.device())?.log()?;
        let mut x = self.tokens.forward(&inputs.contiguous()?)?.broadcast_add(&self.positions)?;
        for block in &self.blocks {
            x = block.forward(&x, &mask)?;
        }
        let logits = x.apply(&self.norm)?.apply(&self.head)?;
        loss::cross_entropy(&logits.flatten_to(1)?, &targets.flatten_all()?)
    }
}

/// Draws the matrices from `seed`, which candle's CPU generator cannot do.
pub fn initialize(variables: &VarMap, seed: u64) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut matrices = Vec::from_iter(variables.data().lock().unwrap().clone());
    matrices.retain(|(_, variable)| variable.rank() == 2);
    matrices.sort_by(|one, other| one.0.cmp(&other.0));
    matrices.iter().try_for_each(|(_, matrix)| {
        let values = Vec::from_iter((0..matrix.elem_count()).map(|_| (random.f32() - 0.5) * 0.1));
        matrix.set(&Tensor::from_vec(values, matrix.shape(), matrix.device())?)
    })
}

struct Block {
    attention_norm: Norm,
    query_key_value: Linear,
    projection: Linear,
    mlp_norm: Norm,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(width: usize, vb: &VarBuilder) -> Result<Self> {
        Ok(Self {
            attention_norm: Norm::new(width, &vb.pp("attention_norm"))?,
            query_key_value: linear_no_bias(width, 3 * width, vb.pp("query_key_value"))?,
            projection: linear_no_bias(width, width, vb.pp("projection"))?,
            mlp_norm: Norm::new(width, &vb.pp("mlp_norm"))?,
            up: linear_no_bias(width, 4 * width, vb.pp("up"))?,
            down: linear_no_bias(4 * width, width, vb.pp("down"))?,
        })
    }

    fn forward(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let x = (x + self.attend(&x.apply(&self.attention_norm)?, mask)?)?;
        &x + x.apply(&self.mlp_norm)?.apply(&self.up)?.silu()?.apply(&self.down)?
    }

    fn attend(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (rows, context, width) = x.dims3()?;
        let parts = x.apply(&self.query_key_value)?;
        let [query, key, value] = [0, 1, 2].map(|part| {
            let heads = (rows, context, width / HEAD_WIDTH, HEAD_WIDTH);
            parts.narrow(2, part * width, width)?.reshape(heads)?.transpose(1, 2)?.contiguous()
        });
        let scores = (query?.matmul(&key?.t()?)? / (HEAD_WIDTH as f64).sqrt())?;
        let mixed = ops::softmax(&scores.broadcast_add(mask)?, D::Minus1)?.matmul(&value?)?;
        mixed.transpose(1, 2)?.reshape(x.shape())?.apply(&self.projection)
    }
}

/// RMS normalisation, from operations that all have a backward pass.
struct Norm(Tensor);

impl Norm {
    fn new(width: usize, vb: &VarBuilder) -> Result<Self> {
        vb.get_with_hints(width, "weight", Init::Const(1.0)).map(Self)
    }
}

impl Module for Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::rms_norm_slow(x, &self.0, 1e-5)
    }
}
