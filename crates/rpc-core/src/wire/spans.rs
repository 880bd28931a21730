//! Decides which bytes of a storage travel, given the views of it in one message.
//!
//! 1. Bytes outside the views never leave.
//! 2. Views of one storage arrive as views of one storage, and those that overlap still do.
//! 3. Strides survive where the span is small or mostly covered. Other views are compacted.

use std::ops::Range;

use smallvec::SmallVec;

use crate::tensor::{Layout, TensorError, View};

/// A span up to this size keeps its strides however little of it is covered.
const SMALL_SPAN: usize = 8 << 10;
/// A multiple of every element's size.
const ANY_ELEMENT: usize = 16;

/// The bytes to send for `views`, which share a storage. It may give them another storage, and leaves
/// their offsets counting from the start of those bytes.
pub(super) fn select(views: &mut [&mut View]) -> Result<Range<usize>, TensorError> {
    match without_gaps(views) {
        Some(range) => {
            views
                .iter_mut()
                .for_each(|view| shift(view, range.start, 0));
            Ok(range)
        }
        None => rebuild(views),
    }
}

fn is_empty(view: &View) -> bool {
    view.layout.shape().contains(&0)
}

/// Moves a view so that what lay at byte `from` lies at byte `to`.
fn shift(view: &mut View, from: usize, to: usize) {
    let offset = match is_empty(view) {
        true => 0,
        false if from == to => return,
        false => (view.byte_span().start - from + to) / view.dtype.size(),
    };
    view.layout.move_to(offset);
}

/// The one range that the views cover in full, if there is one. Sorts them by where they start.
fn without_gaps(views: &mut [&mut View]) -> Option<Range<usize>> {
    views.sort_unstable_by_key(|view| view.byte_span().start);
    let mut covered: Option<Range<usize>> = None;
    for view in views.iter().filter(|view| !is_empty(view)) {
        let span = view.byte_span();
        let covered = covered.get_or_insert(span.start..span.start);
        let dense = view.layout.is_contiguous() || view.layout.footprint().is_contiguous();
        if !dense || span.start > covered.end || covered.start & (view.dtype.size() - 1) != 0 {
            return None;
        }
        covered.end = covered.end.max(span.end);
    }
    Some(covered.unwrap_or(0..0))
}

/// Builds a new storage that holds the views, which are sorted, and zeros.
fn rebuild(all: &mut [&mut View]) -> Result<Range<usize>, TensorError> {
    let source = all[0].storage.clone();
    let (empty, mut views): (Vec<_>, Vec<_>) = all
        .iter_mut()
        .map(|view| &mut **view)
        .partition(|view| is_empty(view));
    empty.into_iter().for_each(|view| shift(view, 0, 0));
    // Equal views become neighbours, so that each is copied once.
    views.sort_by(|a, b| key(a).cmp(&key(b)));

    let (mut steps, mut len) = (Vec::new(), 0usize);
    let as_one = is_worth_keeping(&views);
    let mut rest = &mut views[..];
    while !rest.is_empty() {
        let count = if as_one { rest.len() } else { chained(rest) };
        let group = rest
            .split_off_mut(..count)
            .expect("a count within the views");
        let keep = is_worth_keeping(group) || overlap(group);
        let span = span(group);
        let to = len.next_multiple_of(ANY_ELEMENT);
        for equal in group.chunk_by_mut(|a, b| key(a) == key(b)) {
            let size = equal[0].dtype.size();
            if keep {
                let (from, start) = (span.start, equal[0].byte_span().start);
                let elements = equal[0].layout.footprint();
                steps.push(elements.step(size, start - from + to, false));
                equal.iter_mut().for_each(|view| shift(view, from, to));
                len = to + span.len();
            } else {
                let to = len.next_multiple_of(ANY_ELEMENT);
                let (elements, layout) = compact(&equal[0].layout, to / size)?;
                len = to + elements.numel() * size;
                steps.push(elements.step(size, to, true));
                equal
                    .iter_mut()
                    .for_each(|view| view.layout = layout.clone());
            }
        }
    }

    let storage = source.gather(&steps, len)?;
    all.iter_mut()
        .for_each(|view| view.storage = storage.clone());
    Ok(0..len)
}

fn key(view: &View) -> (usize, usize, &Layout) {
    (view.byte_span().start, view.dtype.size(), &view.layout)
}

fn distinct<'a>(views: &'a [&mut View]) -> impl Iterator<Item = &'a View> {
    views
        .chunk_by(|a, b| key(a) == key(b))
        .map(|equal| &*equal[0])
}

/// The bytes from the first view to the end of the last, starting where every dtype is aligned.
fn span(views: &[&mut View]) -> Range<usize> {
    let widest = views
        .iter()
        .map(|view| view.dtype.size())
        .max()
        .unwrap_or(1);
    let end = views
        .iter()
        .map(|view| view.byte_span().end)
        .max()
        .unwrap_or(0);
    views[0].byte_span().start / widest * widest..end
}

fn is_worth_keeping(views: &[&mut View]) -> bool {
    let covered = distinct(views).map(|view| view.layout.footprint().numel() * view.dtype.size());
    let covered = covered.fold(0, usize::saturating_add);
    span(views).len() <= SMALL_SPAN.max(covered.saturating_mul(2))
}

/// How many of the first views have spans that reach into one another.
fn chained(views: &[&mut View]) -> usize {
    let mut end = views[0].byte_span().end;
    let mut reached = |span: Range<usize>| {
        let reached = span.start < end;
        end = end.max(span.end);
        reached
    };
    views
        .iter()
        .take_while(|view| reached(view.byte_span()))
        .count()
}

/// Whether two different views have a byte in common, as a row and a column of one matrix do.
fn overlap(views: &[&mut View]) -> bool {
    if distinct(views).nth(1).is_none() {
        return false;
    }
    let mut runs = Vec::new();
    for view in distinct(views) {
        let step = view.layout.footprint().step(view.dtype.size(), 0, false);
        step.for_each_run(|start, _| runs.push((start, start + step.run)));
    }
    runs.sort_unstable();
    runs.windows(2).any(|pair| pair[1].0 < pair[0].1)
}

/// The elements to copy for a view, and its layout afterwards. What it only repeats is sent once.
fn compact(view: &Layout, offset: usize) -> Result<(Layout, Layout), TensorError> {
    let once = view
        .axes()
        .map(|(size, stride)| (if stride == 0 { 1 } else { size }, stride));
    let elements = Layout::from_axes(once, view.offset())?;
    let dense = Layout::contiguous(elements.shape())?;
    let strides = view.strides().iter().zip(dense.strides());
    let strides: SmallVec<_, 4> = strides
        .map(|(&old, &new)| if old == 0 { 0 } else { new })
        .collect();
    let layout = Layout::new(view.shape(), &strides, offset)?;
    Ok((elements, layout))
}
