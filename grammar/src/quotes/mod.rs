//! Tells markup that is quoted from markup that is meant, a byte at a time.
//!
//! Each kind of quote is followed by itself, so that a stray one hides no other. Markup is quoted if any quote that was
//! open around it is closed, and meant once they have all lapsed.

mod code;

pub use self::code::CodeQuotes;

/// What opens and closes each kind of quote other than Markdown's code.
const PAIRS: [(&str, &str); 13] = [
    ("\"", "\""),
    ("'", "'"),
    ("‘", "’"),
    ("“", "”"),
    ("„", "“"),
    ("«", "»"),
    ("「", "」"),
    ("<!--", "-->"),
    ("<code", "</code>"),
    ("<kbd", "</kbd>"),
    ("<samp", "</samp>"),
    ("<pre", "</pre>"),
    ("<blockquote", "</blockquote>"),
];

/// A set of kinds has a bit for each of [`PAIRS`], and then this one.
const CODE: u16 = 1 << PAIRS.len();
/// The marks that open and close alike.
const STRAIGHT: u16 = 0b11;
/// The marks that have other uses too, and so lapse with their paragraph.
const AMBIGUOUS: u16 = 0b111;
/// HTML's, which are blocks like a fence if they begin a line.
const HTML: u16 = 0b11_1111 << 7;

/// Where several are open, the first of these counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Quote {
    Fence,
    /// It opened on this line.
    Span,
    /// It opened on an earlier line, or may be no quote at all.
    WrappedSpan,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum QuoteEnd {
    Closed,
    /// It was never closed, so it quoted nothing.
    Lapsed,
}

#[derive(Clone, Default)]
pub struct Quotes {
    code: CodeQuotes,
    /// The last bytes. A mark is judged when the byte after it comes.
    tail: [u8; 16],
    open: u16,
    /// Those whose mark stands on this line, and is not likely to be the end of another quote.
    plain: u16,
    blocks: u16,
    open_before_code: u16,
    /// Those that were open around markup, and whose end is reported.
    awaited: u16,
}

impl Quotes {
    /// The marks that end a quote, other than backticks and tildes.
    pub fn closers() -> impl Iterator<Item = &'static str> {
        PAIRS.into_iter().map(|(_, closer)| closer)
    }

    /// The quote that is open. Whether it will ever be closed is not yet known.
    pub fn open(&self) -> Option<Quote> {
        let sets = [(self.blocks, Quote::Fence), (self.plain, Quote::Span), (self.open, Quote::WrappedSpan)];
        let quotes = sets.into_iter().filter(|(set, _)| self.open & set != 0).map(|(_, quote)| quote);
        quotes.chain(self.code.open()).min()
    }

    /// Whether a span is open whose mark does not look like a stray one.
    pub fn is_plainly_open(&self) -> bool {
        self.code.is_plainly_open() || self.open & self.plain != 0
    }

    /// Whether the line is in a block quote or in indented code, which need no closing.
    pub fn in_block(&self) -> bool {
        self.code.in_block()
    }

    pub fn previous(&self) -> Option<u8> {
        self.tail.last().copied().filter(|&byte| byte != 0)
    }

    /// The first verdict in the text on the markup before it.
    pub fn feed(&mut self, text: &str) -> Option<QuoteEnd> {
        text.bytes().fold(None, |first, byte| first.or(self.push(byte)))
    }

    /// Moves past markup, whose own text is not prose. A verdict is on earlier markup.
    pub fn marker(&mut self) -> Option<QuoteEnd> {
        let code_end = self.code.marker();
        let end = self.step(b'<', code_end);
        self.awaited |= match self.code.open() {
            Some(Quote::Fence) => CODE,
            Some(_) => CODE | self.open,
            None => self.open,
        };
        end
    }

    pub fn push(&mut self, byte: u8) -> Option<QuoteEnd> {
        let code_end = self.code.push(byte);
        self.step(byte, code_end)
    }

    fn step(&mut self, next: u8, code_end: Option<QuoteEnd>) -> Option<QuoteEnd> {
        let (mut closed, opened) = self.marks(next);
        let ends_paragraph = next == b'\n' && (self.tail.ends_with(b"\n") || self.tail.ends_with(b"\n\r"));
        let mut lapsed = opened | if ends_paragraph { AMBIGUOUS } else { 0 };
        let leading = if opened == 0 { 0 } else { self.line_openers() };
        // On a line of its own, a mark may well be the end of a quote of several lines.
        let doubtful = STRAIGHT & if self.mark_follows_space() { leading & self.open } else { STRAIGHT };
        self.open = self.open & !(closed | lapsed) | opened;
        self.blocks = self.blocks & !opened | opened & leading & HTML;
        self.plain = if next == b'\n' { 0 } else { self.plain & !opened | opened & !doubtful };
        match code_end {
            // Marks in code quote nothing beyond it.
            Some(QuoteEnd::Closed) => (closed, self.open) = (closed | CODE, self.open & self.open_before_code),
            Some(QuoteEnd::Lapsed) => lapsed |= CODE,
            None => {}
        }
        if self.code.open().is_none() {
            self.open_before_code = self.open;
        }
        self.tail.copy_within(1.., 0);
        self.tail[self.tail.len() - 1] = next;

        let awaited = std::mem::take(&mut self.awaited);
        if awaited & closed != 0 {
            return Some(QuoteEnd::Closed);
        }
        self.awaited = awaited & !lapsed;
        (awaited != 0 && self.awaited == 0).then_some(QuoteEnd::Lapsed)
    }

    /// The kinds whose opener is all that the line has.
    fn line_openers(&self) -> u16 {
        let line = self.tail.rsplit(|byte| matches!(byte, 0 | b'\n')).next().unwrap_or_default();
        PAIRS.iter().position(|(opener, _)| opener.as_bytes() == line).map_or(0, |index| 1 << index)
    }

    fn mark_follows_space(&self) -> bool {
        let [.., before, _] = self.tail;
        before.is_ascii_whitespace() || b"\0([{=".contains(&before)
    }

    /// The kinds that the text so far ends by closing, and by opening.
    fn marks(&self, next: u8) -> (u16, u16) {
        let [.., before, _] = self.tail;
        let follows_space = self.mark_follows_space();
        let looks_opening = follows_space && !next.is_ascii_whitespace() && !b".,;:!?)*\"'".contains(&next);
        let mut opened = 0;
        for (index, (opener, closer)) in PAIRS.into_iter().enumerate() {
            let closes = || match closer {
                "'" | "’" if next.is_ascii_alphanumeric() => false,
                _ => opener != closer || !looks_opening,
            };
            let opens = || match opener {
                "\"" => !before.is_ascii_alphanumeric() && !b".!?)\\".contains(&before),
                "'" => (follows_space || b":*".contains(&before)) && !next.is_ascii_digit(),
                "<code" | "<kbd" | "<samp" | "<pre" | "<blockquote" => matches!(next, b'>' | b' '),
                _ => true,
            };
            if self.open & 1 << index != 0 && self.tail.ends_with(closer.as_bytes()) && closes() {
                return (1 << index, 0);
            }
            opened |= u16::from(self.tail.ends_with(opener.as_bytes()) && opens()) << index;
        }
        (0, opened)
    }
}
