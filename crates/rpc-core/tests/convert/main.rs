//! Conversions to and from other libraries' tensors.

mod candle;
mod cases;
mod dlpack;
mod ndarray;
mod safetensors;
