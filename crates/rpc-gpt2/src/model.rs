//! GPT-2 on candle, for one sequence, in parts that run one after another. It knows nothing of workers.

use std::ops::Range;

use anyhow::Result;
use candle_core::{D, DType, Tensor};
use rpc_core::convert::TensorFile;

use crate::files::{Config, Files};

/// Some layers in a row. The first part also embeds tokens, and the last also picks the next one.
pub(crate) struct Part {
    pub(crate) layers: Range<usize>,
    embedding: Option<Embedding>,
    blocks: Vec<Block>,
    head: Option<Head>,
}

impl Part {
    /// Part `index` of `count`.
    pub(crate) fn load(files: &Files, index: usize, count: usize) -> Result<Self> {
        let weights = Weights::open(files)?;
        let total = weights.config.n_layer;
        let layers = index * total / count..(index + 1) * total / count;
        let blocks = layers.clone().map(|layer| weights.block(layer));
        let (is_first, is_last) = (index == 0, index + 1 == count);
        Ok(Self {
            embedding: is_first.then(|| weights.embedding()).transpose()?,
            blocks: blocks.collect::<Result<_>>()?,
            head: is_last.then(|| weights.head()).transpose()?,
            layers,
        })
    }

    /// Takes the tokens or the states of positions that it has not seen yet. Gives their new states, with a
    /// row for each, or the next token.
    pub(crate) fn forward(&mut self, mut x: Tensor) -> Result<Tensor> {
        if let Some(embedding) = &mut self.embedding {
            x = embedding.forward(&x)?;
        }
        for block in &mut self.blocks {
            x = block.forward(&x)?;
        }
        match &self.head {
            Some(head) => head.forward(&x),
            None => Ok(x),
        }
    }
}

struct Embedding {
    tokens: Tensor,
    positions: Tensor,
    seen: usize,
}

impl Embedding {
    fn forward(&mut self, tokens: &Tensor) -> Result<Tensor> {
        let positions = self.positions.narrow(0, self.seen, tokens.dims1()?)?;
        self.seen += tokens.dims1()?;
        Ok((self.tokens.embedding(tokens)? + positions)?)
    }
}

struct Block {
    attention_norm: Norm,
    attention: Attention,
    mlp_norm: Norm,
    widen: Linear,
    narrow: Linear,
}

impl Block {
    fn forward(&mut self, x: &Tensor) -> Result<Tensor> {
        let x = (x + self.attention.forward(&self.attention_norm.forward(x)?)?)?;
        let wide = self.widen.forward(&self.mlp_norm.forward(&x)?)?.gelu()?;
        Ok((x + self.narrow.forward(&wide)?)?)
    }
}

struct Attention {
    heads: usize,
    input: Linear,
    output: Linear,
    /// The keys and values of earlier positions, by head, position and feature.
    past: Option<(Tensor, Tensor)>,
}

impl Attention {
    fn forward(&mut self, x: &Tensor) -> Result<Tensor> {
        let (new, width) = x.dims2()?;
        let all = self.input.forward(x)?.reshape((new, 3, self.heads, ()))?;
        let all = all.permute((1, 2, 0, 3))?.contiguous()?;
        let (queries, mut keys, mut values) = (all.get(0)?, all.get(1)?, all.get(2)?);
        if let Some((past_keys, past_values)) = &self.past {
            keys = Tensor::cat(&[past_keys, &keys], 1)?;
            values = Tensor::cat(&[past_values, &values], 1)?;
        }
        let (_, total, features) = keys.dims3()?;
        let hidden = |row, column| column > total - new + row;
        let mask = (0..new * total).map(|at| match hidden(at / total, at % total) {
            true => f32::NEG_INFINITY,
            false => 0.0,
        });
        let mask = Tensor::from_vec(mask.collect(), (new, total), x.device())?;
        let scores = (queries.matmul(&keys.t()?)? / (features as f64).sqrt())?;
        let mixed = softmax(&scores.broadcast_add(&mask)?)?.matmul(&values)?;
        self.past = Some((keys, values));
        let mixed = mixed.transpose(0, 1)?.reshape((new, width))?;
        self.output.forward(&mixed)
    }
}

fn softmax(x: &Tensor) -> Result<Tensor> {
    let powers = x.broadcast_sub(&x.max_keepdim(D::Minus1)?)?.exp()?;
    Ok(powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)?)
}

struct Head {
    norm: Norm,
    /// A row for each token.
    vocabulary: Tensor,
}

impl Head {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let last = self.norm.forward(&x.narrow(0, x.dim(0)? - 1, 1)?)?;
        Ok(last.matmul(&self.vocabulary.t()?)?.squeeze(0)?.argmax(0)?)
    }
}

/// GPT-2 stores a weight with a row for each input.
struct Linear {
    weight: Tensor,
    bias: Tensor,
}

impl Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.matmul(&self.weight)?.broadcast_add(&self.bias)?)
    }
}

struct Norm {
    weight: Tensor,
    bias: Tensor,
    epsilon: f64,
}

impl Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let centred = x.broadcast_sub(&x.mean_keepdim(1)?)?;
        let deviation = (centred.sqr()?.mean_keepdim(1)? + self.epsilon)?.sqrt()?;
        let scaled = centred.broadcast_div(&deviation)?;
        let scaled = scaled.broadcast_mul(&self.weight)?;
        Ok(scaled.broadcast_add(&self.bias)?)
    }
}

/// Builds layers from a checkpoint, by Hugging Face's names.
struct Weights {
    file: TensorFile,
    config: Config,
}

impl Weights {
    fn open(files: &Files) -> Result<Self> {
        let (file, config) = (files.weights()?, files.config()?);
        Ok(Self { file, config })
    }

    fn has(&self, name: &str) -> bool {
        self.file.names().iter().any(|known| known == name)
    }

    fn get(&self, name: &str) -> Result<Tensor> {
        // Checkpoints that were saved with their head have this prefix.
        let prefixed = format!("transformer.{name}");
        let name = if self.has(&prefixed) { &prefixed } else { name };
        let weight = self.file.tensor(name)?.into_candle()?;
        Ok(weight.to_dtype(DType::F32)?)
    }

    fn linear(&self, name: &str) -> Result<Linear> {
        Ok(Linear {
            weight: self.get(&format!("{name}.weight"))?,
            bias: self.get(&format!("{name}.bias"))?,
        })
    }

    fn norm(&self, name: &str) -> Result<Norm> {
        let Linear { weight, bias } = self.linear(name)?;
        Ok(Norm {
            weight,
            bias,
            epsilon: self.config.layer_norm_epsilon,
        })
    }

    fn embedding(&self) -> Result<Embedding> {
        Ok(Embedding {
            tokens: self.get("wte.weight")?,
            positions: self.get("wpe.weight")?,
            seen: 0,
        })
    }

    fn block(&self, layer: usize) -> Result<Block> {
        Ok(Block {
            attention_norm: self.norm(&format!("h.{layer}.ln_1"))?,
            attention: Attention {
                heads: self.config.n_head,
                input: self.linear(&format!("h.{layer}.attn.c_attn"))?,
                output: self.linear(&format!("h.{layer}.attn.c_proj"))?,
                past: None,
            },
            mlp_norm: self.norm(&format!("h.{layer}.ln_2"))?,
            widen: self.linear(&format!("h.{layer}.mlp.c_fc"))?,
            narrow: self.linear(&format!("h.{layer}.mlp.c_proj"))?,
        })
    }

    fn head(&self) -> Result<Head> {
        // Most checkpoints use the embedding here too.
        let own = Some("lm_head.weight").filter(|name| self.has(name));
        Ok(Head {
            norm: self.norm("ln_f")?,
            vocabulary: self.get(own.unwrap_or("wte.weight"))?,
        })
    }
}
