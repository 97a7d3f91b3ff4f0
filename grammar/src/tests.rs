use serde_json::{Value, json};

use super::*;

const STOP: u32 = 6;
const THINK: u32 = 7;

fn grammars(decoder: Value, tokens: &[&str]) -> Grammars {
    let added = |id, content, special| json!({"id": id, "content": content, "special": special});
    let tokenizer = json!({
        "added_tokens": [added(STOP, "<end>", true), added(THINK, "<think>", false), added(8, "é", false)],
        "decoder": decoder,
        "model": {"vocab": tokens.iter().copied().zip(0..).collect::<Value>()},
    });
    // The model has more rows than the tokenizer has tokens.
    Grammars::new(tokenizer.to_string().as_bytes(), 32).unwrap()
}

fn byte_level() -> Grammars {
    let stage = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    grammars(json!({"type": "Sequence", "decoders": [stage]}), &["a", "b", "Ġa", "Ã", "©", "ab"])
}

fn byte_fallback() -> Grammars {
    let space = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    let stages = json!([space, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]);
    grammars(json!({"type": "Sequence", "decoders": stages}), &["a", "b", "▁a", "<0xC3>", "<0xA9>", "ab"])
}

/// The ids that are allowed at the start, and after each token.
fn walk(constraint: &mut Constraint, tokens: &[u32]) -> Vec<Vec<u32>> {
    let allowed = |constraint: &mut Constraint| {
        let [word] = constraint.mask().unwrap()[..] else { panic!("32 ids take one word") };
        (0..32).filter(|id| word >> id & 1 == 1).collect()
    };
    let mut masks = vec![allowed(constraint)];
    for &token in tokens {
        constraint.accept(token).unwrap();
        masks.push(allowed(constraint));
    }
    masks
}

#[test]
fn tokens_stand_for_their_bytes() {
    for grammars in [byte_level(), byte_fallback()] {
        let mut constraint = grammars.compile(r#"start: " aéab""#, &[STOP]).unwrap();
        assert_eq!(walk(&mut constraint, &[2, 3, 4, 5]), [vec![2], vec![3, 8], vec![4], vec![0, 5], vec![STOP]]);
    }
}

#[test]
fn stop_tokens_are_allowed_where_the_grammar_may_end_or_names_them() {
    let mut constraint = byte_level().compile(r#"start: <[6]> "a" "b"?"#, &[STOP, 20, 99]).unwrap();
    assert_eq!(walk(&mut constraint, &[STOP]), [vec![STOP], vec![0, 5]]);
    assert_eq!(walk(&mut constraint, &[0])[1], [1, STOP, 20]);
    assert_eq!(walk(&mut constraint, &[1])[1], [STOP, 20]);
    assert!(constraint.accept(20).is_ok());
}

#[test]
fn text_matches_no_markup_and_ranges_no_missing_token() {
    let grammars = byte_level();
    let mut text = grammars.compile("start: /.+/", &[STOP]).unwrap();
    assert_eq!(walk(&mut text, &[]), [[0, 1, 2, 3, 5, 8]]);
    let mut range = grammars.compile(r#"start: <[7]> <[^6,7]>* <[7]> "b""#, &[]).unwrap();
    let any = vec![0, 1, 2, 3, 4, 5, THINK, 8];
    assert_eq!(walk(&mut range, &[THINK, 3, THINK, 1]), [vec![THINK], any.clone(), any, vec![1], vec![]]);
}

#[test]
fn a_token_that_does_not_fit_is_rejected_and_changes_nothing() {
    let mut constraint = byte_level().compile(r#"start: "a""#, &[STOP]).unwrap();
    for token in [1, STOP, 20, 32, u32::MAX] {
        assert_eq!(constraint.accept(token), Err(Error::Rejected(token)));
    }
    assert_eq!(walk(&mut constraint, &[0]), [[0], [STOP]]);
}

#[test]
fn a_slow_constraint_gives_the_same_masks_and_past_its_limits_spells_by_the_byte() {
    let (grammars, lark, tokens) = (byte_level(), r#"start: <[7]> /[ab]*a[ab]{3}/ " a""#, [THINK, 0, 5, 1, 2]);
    let full = walk(&mut grammars.compile(lark, &[STOP]).unwrap(), &tokens);
    let masks = |fuel| {
        let mut slow = SlowConstraint::new(lark.into(), vec![STOP]);
        slow.limits.step_lexer_fuel = fuel;
        let words = (0..=tokens.len()).map(|count| slow.mask(&grammars, &tokens[..count]).unwrap()[0]);
        words.map(|word| (0..32).filter(|id| word >> id & 1 == 1).collect()).collect::<Vec<Vec<u32>>>()
    };
    assert_eq!(masks(1_000_000), full);
    assert_eq!(full[1..4], [[0, 1, 5]; 3]);
    assert_eq!(masks(1)[..4], [vec![THINK], vec![0, 1], vec![0, 1], vec![0, 1]]);
}

#[test]
fn errors_name_their_cause() {
    let grammars = byte_level();
    let link = |index| (format!("d{index}"), json!({"items": {"$ref": format!("#/$defs/d{}", index + 1)}}));
    let chain = json!({"$ref": "#/$defs/d0", "$defs": (0..3000).map(link).collect::<Value>()});
    let cases = [
        ("start: other".into(), "other"),
        (r#"start: %json {"type": "array", "uniqueItems": true}"#.into(), "uniqueItems"),
        (r#"start: %json {"$ref": "https://example.com/schema"}"#.into(), "example.com"),
        (format!("start: %json {chain}"), "d3000"),
        (format!("start: \"{}\"", "a".repeat(MAX_GRAMMAR_BYTES)), "larger than"),
    ];
    for (lark, word) in cases {
        let error = grammars.compile(&lark, &[]).err().unwrap().to_string();
        assert!(error.contains(word) && !error.contains('\n'), "{error}");
    }
    for lark in [r#"start: "z""#, r##"start: %json {"$ref": "#"}"##] {
        let mut constraint = grammars.compile(lark, &[STOP]).unwrap();
        for _ in 0..2 {
            assert!(matches!(constraint.mask(), Err(Error::Stuck(why)) if why.contains("dead end")), "{lark}");
        }
    }
    for broken in ["", "[]", "{}", r#"{"decoder": 1}"#] {
        assert!(matches!(Grammars::new(broken.as_bytes(), 8), Err(Error::Tokenizer(_))));
    }
}
