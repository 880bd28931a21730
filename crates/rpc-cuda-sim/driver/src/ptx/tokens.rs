//! Splits PTX into words and punctuation.

use super::Parsed;

pub(super) struct Tokens<'a> {
    rest: &'a str,
    /// The line of the token taken last.
    pub(super) line: usize,
    lines_passed: usize,
}

impl<'a> Tokens<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self {
            rest: text,
            line: 1,
            lines_passed: 0,
        }
    }

    /// The next token, which is empty at the end.
    pub(super) fn peek(&mut self) -> &'a str {
        self.skip_blanks();
        let in_word = |c: char| c.is_ascii_alphanumeric() || "_$%.".contains(c);
        let len = match self.rest.chars().next() {
            Some(first) if !in_word(first) => first.len_utf8(),
            _ => self.rest.find(|c| !in_word(c)).unwrap_or(self.rest.len()),
        };
        &self.rest[..len]
    }

    pub(super) fn take(&mut self) -> Parsed<&'a str> {
        let token = self.peek();
        self.rest = &self.rest[token.len()..];
        self.line = self.lines_passed + 1;
        match token {
            "" => Err("the text ends too early".into()),
            _ => Ok(token),
        }
    }

    /// Takes the next token if it is `token`.
    pub(super) fn accept(&mut self, token: &str) -> bool {
        self.peek() == token && self.take().is_ok()
    }

    pub(super) fn expect(&mut self, token: &str) -> Parsed<()> {
        match self.take()? {
            found if found == token => Ok(()),
            found => Err(format!("expected `{token}`, found `{found}`")),
        }
    }

    /// Takes a signed integer, in two's complement.
    pub(super) fn integer(&mut self) -> Parsed<u64> {
        let negative = self.accept("-");
        let value = integer(self.take()?)?;
        Ok(if negative {
            value.wrapping_neg()
        } else {
            value
        })
    }

    /// Takes one or more items with commas between them.
    pub(super) fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.accept(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn skip_blanks(&mut self) {
        loop {
            let text = self.rest.trim_start();
            let after = |end| text.split_once(end).map_or("", |(_, after)| after);
            let text = match text.as_bytes() {
                [b'/', b'/', ..] => after("\n"),
                [b'/', b'*', ..] => after("*/"),
                _ => text,
            };
            let skipped = &self.rest[..self.rest.len() - text.len()];
            if skipped.is_empty() {
                return;
            }
            self.lines_passed += skipped.matches('\n').count();
            self.rest = text;
        }
    }
}

pub(super) fn integer(word: &str) -> Parsed<u64> {
    let digits = word.trim_end_matches('U');
    let (digits, radix) = match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&digits[2..], 16),
        [b'0', b'b' | b'B', ..] => (&digits[2..], 2),
        [b'0', ..] => (digits, 8),
        _ => (digits, 10),
    };
    u64::from_str_radix(digits, radix).map_err(|_| format!("`{word}` is not an integer"))
}
