//! Reads the structure of a module: directives, kernels, declarations and statements.

use std::ops::Range;

use super::Parsed;
use super::arithmetic::Type;
use super::decode::{Operand, decode};
use super::program::{Instruction, Kernel, Module};
use super::scope::Scope;
use super::tokens::Tokens;

const MAX_PARAMETER_BYTES: u64 = 4096;
const MAX_REGISTERS: u64 = 1 << 16;

pub(crate) fn parse(text: &str) -> Parsed<Module> {
    if !text.is_ascii() {
        return Err("PTX must be ASCII, even in comments".into());
    }
    let mut tokens = Tokens::new(text);
    module(&mut tokens).map_err(|problem| format!("line {} of the PTX: {problem}", tokens.line))
}

fn module(tokens: &mut Tokens) -> Parsed<Module> {
    tokens.expect(".version")?;
    let number = |digits: &str| digits.parse::<u8>().ok().map(i32::from);
    let version = tokens.take()?.split_once('.');
    let version = version.and_then(|(major, minor)| number(major).zip(number(minor)));
    let (major, minor) = version.ok_or("expected a version such as 7.0")?;
    tokens.expect(".target")?;
    tokens.list(Tokens::take)?;
    tokens.expect(".address_size")?;
    tokens.expect("64")?;
    let mut kernels = Vec::new();
    while !tokens.peek().is_empty() {
        tokens.accept(".visible");
        tokens.expect(".entry")?;
        kernels.push(kernel(tokens)?);
    }
    Ok(Module {
        // PTX 8.0 came with CUDA 12.0, and 9.0 with 13.0.
        oldest_driver: (major + 4) * 1000 + minor * 10,
        kernels,
    })
}

fn kernel(tokens: &mut Tokens) -> Parsed<Kernel> {
    let (name, mut scope) = (tokens.take()?.to_owned(), Scope::new());
    let mut parameters = Vec::new();
    if tokens.accept("(") && !tokens.accept(")") {
        let mut end = 0;
        parameters = tokens.list(|tokens| parameter(tokens, &mut scope, &mut end))?;
        tokens.expect(")")?;
    }
    while [".maxntid", ".minnctapersm", ".maxnreg"].contains(&tokens.peek()) {
        tokens.take()?;
        tokens.list(Tokens::integer)?;
    }
    tokens.expect("{")?;
    let mut code = Vec::new();
    while !tokens.accept("}") {
        statement(tokens, &mut scope, &mut code)?;
    }
    Ok(Kernel {
        name,
        parameters,
        slots: scope.finish()?,
        code,
    })
}

/// A parameter's name stands for its offset, so that it can be indexed through a register.
fn parameter(tokens: &mut Tokens, scope: &mut Scope, end: &mut u64) -> Parsed<Range<usize>> {
    tokens.expect(".param")?;
    let alignment = tokens.accept(".align").then(|| tokens.integer());
    let size = declared_type(tokens)?.size();
    let alignment = alignment.unwrap_or(Ok(size))?;
    let name = tokens.take()?;
    let mut count = 1;
    if tokens.accept("[") {
        count = tokens.integer()?;
        tokens.expect("]")?;
    }
    let start = end.checked_next_multiple_of(alignment).unwrap_or(u64::MAX);
    *end = start.saturating_add(size.saturating_mul(count));
    if *end > MAX_PARAMETER_BYTES {
        return Err(format!("`{name}` does not fit in the parameter space"));
    }
    scope.declare_constant(name, start);
    Ok(start as usize..*end as usize)
}

fn declared_type(tokens: &mut Tokens) -> Parsed<Type> {
    let word = tokens.take()?;
    let ty = word.strip_prefix('.').and_then(Type::named);
    ty.ok_or_else(|| format!("the stand-in does not simulate the type `{word}`"))
}

fn statement(tokens: &mut Tokens, scope: &mut Scope, code: &mut Vec<Instruction>) -> Parsed<()> {
    if tokens.accept(".reg") {
        declared_type(tokens)?;
        tokens.list(|tokens| registers(tokens, scope))?;
        return tokens.expect(";");
    }
    let mut guard = None;
    if tokens.accept("@") {
        let wanted = !tokens.accept("!");
        guard = Some((scope.register(tokens.take()?)?, wanted));
    }
    let (word, line) = (tokens.take()?, tokens.line);
    if guard.is_none() && tokens.accept(":") {
        return scope.place_label(word, code.len());
    }
    if word.starts_with(['.', '{']) {
        return Err(format!("the stand-in does not simulate `{word}`"));
    }
    let operands = match tokens.peek() {
        ";" => Vec::new(),
        _ => tokens.list(operand)?,
    };
    tokens.expect(";")?;
    code.push(Instruction {
        line,
        guard,
        operation: decode(word, &operands, scope)?,
    });
    Ok(())
}

/// `name`, or `name<count>` for a numbered family.
fn registers(tokens: &mut Tokens, scope: &mut Scope) -> Parsed<()> {
    let name = tokens.take()?;
    if !tokens.accept("<") {
        scope.declare_register(name);
        return Ok(());
    }
    for index in 0..tokens.integer()?.min(MAX_REGISTERS) {
        scope.declare_register(&format!("{name}{index}"));
    }
    tokens.expect(">")
}

fn operand(tokens: &mut Tokens) -> Parsed<Operand> {
    let word = |tokens: &mut Tokens| {
        let sign = if tokens.accept("-") { "-" } else { "" };
        Ok(format!("{sign}{}", tokens.take()?))
    };
    if tokens.accept("{") {
        let words = tokens.list(word)?;
        tokens.expect("}")?;
        Ok(Operand::Vector(words))
    } else if tokens.accept("[") {
        let base = word(tokens)?;
        let offset = tokens.accept("+").then(|| tokens.integer());
        tokens.expect("]")?;
        Ok(Operand::Address(base, offset.unwrap_or(Ok(0))?))
    } else {
        word(tokens).map(Operand::Word)
    }
}
