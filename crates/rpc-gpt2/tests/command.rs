//! Runs the example as a user does, on a tiny model with random weights.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use rpc_core::Tensor;
use rpc_core::convert::safetensors::serialize_to_file;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

const WIDTH: usize = 16;
const POSITIONS: usize = 40;
const LETTERS: usize = 26;

/// Its tokens are the letters from a to z.
fn tiny_model(layers: usize) -> TempDir {
    let folder = TempDir::new().unwrap();
    let write = |name, json: Value| fs::write(folder.path().join(name), json.to_string()).unwrap();
    let config = json!({
        "n_layer": layers, "n_head": 2, "n_positions": POSITIONS,
        "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new",
    });
    write("config.json", config);
    let letters = ('a'..='z').zip(0..);
    let vocab: Map<_, _> = letters.map(|(c, id)| (c.into(), id.into())).collect();
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [], "decoder": { "type": "Fuse" },
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    });
    write("tokenizer.json", tokenizer);

    let (mut weights, mut random) = (Vec::new(), fastrand::Rng::with_seed(8));
    let mut add = |name: String, shape: &[usize], size: f32| {
        let values = (0..shape.iter().product()).map(|_: usize| size * (random.f32() - 0.5));
        let tensor = Tensor::from_vec(values.collect(), shape).unwrap();
        weights.push((name, tensor.to_safetensors().unwrap()));
    };
    add("wte.weight".into(), &[LETTERS, WIDTH], 2.0);
    add("wpe.weight".into(), &[POSITIONS, WIDTH], 4.0);
    let mut add_layer = |name: String, shape: &[usize], size| {
        add(format!("{name}.weight"), shape, size);
        add(format!("{name}.bias"), &shape[shape.len() - 1..], 0.1);
    };
    add_layer("ln_f".into(), &[WIDTH], 4.0);
    for layer in 0..layers {
        let name = |name| format!("h.{layer}.{name}");
        add_layer(name("ln_1"), &[WIDTH], 4.0);
        add_layer(name("attn.c_attn"), &[WIDTH, 3 * WIDTH], 1.0);
        add_layer(name("attn.c_proj"), &[WIDTH, WIDTH], 1.0);
        add_layer(name("ln_2"), &[WIDTH], 4.0);
        add_layer(name("mlp.c_fc"), &[WIDTH, 4 * WIDTH], 1.0);
        add_layer(name("mlp.c_proj"), &[4 * WIDTH, WIDTH], 0.5);
    }
    serialize_to_file(weights, None, &folder.path().join("model.safetensors")).unwrap();
    folder
}

/// What it printed if it succeeded, or else its errors.
fn run(model: &Path, prompt: &str, tokens: usize) -> Result<String, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_rpc-gpt2"))
        .args([prompt, "--tokens", &tokens.to_string(), "--model"])
        .arg(model)
        .env("TENSOR_RPC_SECRET", format!("{:x}", fastrand::u128(..)))
        .output()
        .unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

fn text(report: &str) -> &str {
    report.split("\n\n").nth(1).unwrap()
}

#[test]
fn three_stages_share_the_layers_and_give_the_tokens_of_one_process() {
    for (layers, ranges) in [(4, ["0..1", "1..2", "2..4"]), (2, ["0..0", "0..1", "1..2"])] {
        let report = run(tiny_model(layers).path(), "abc", 20).unwrap();
        for (stage, range) in ranges.iter().enumerate() {
            let line = format!("stage{stage}: layers {range},");
            assert!(report.contains(&line), "{report}");
        }
        assert!(report.contains("the 20 tokens match"), "{report}");
        let generated = text(&report).strip_prefix("abc").unwrap();
        assert_eq!(generated.len(), 20, "{report}");
        // A model that repeats one letter would match whatever the stages were sent.
        let letters: BTreeSet<_> = generated.chars().collect();
        assert!(letters.len() > 4, "{report}");
        let (_, share) = report.split_once("time in RPC: ").unwrap();
        let share: f64 = share.split_once('%').unwrap().0.parse().unwrap();
        assert!(0.0 < share && share < 100.0, "{report}");
    }
}

/// A prompt takes the mask, and generated tokens take the cache of keys and values.
#[test]
fn a_text_goes_on_alike_whether_its_start_was_given_or_generated() {
    let model = tiny_model(3);
    let generated = run(model.path(), "q", 30).unwrap();
    let given = run(model.path(), &text(&generated)[..16], 15).unwrap();
    assert_eq!(text(&given), text(&generated));
}

#[test]
fn generation_stops_at_the_end_of_the_text() {
    let model = tiny_model(3);
    let endless = run(model.path(), "q", 10).unwrap();
    let generated = &text(&endless).as_bytes()[1..];
    let count = 1 + generated.iter().position(|&c| c == generated[4]).unwrap();
    let path = model.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["eos_token_id"] = (generated[4] - b'a').into();
    fs::write(path, config.to_string()).unwrap();
    let ended = run(model.path(), "q", 10).unwrap();
    assert_eq!(text(&ended), &text(&endless)[..1 + count]);
}

#[test]
fn bad_input_fails_and_says_why() {
    let model = tiny_model(3);
    let fails = |prompt, tokens, reason: &str| {
        let errors = run(model.path(), prompt, tokens).unwrap_err();
        assert!(errors.contains(reason), "{errors}");
    };
    fails("", 1, "the prompt is empty");
    fails("abc", POSITIONS, "do not fit in the model's 40 positions");
    let weights = model.path().join("model.safetensors");
    fs::write(&weights, "not a model").unwrap();
    fails("abc", 1, "malformed safetensors data");
    fs::remove_file(weights).unwrap();
    fails("abc", 1, "has no model.safetensors");
}
