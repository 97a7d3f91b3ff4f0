//! GGUF's tensor types.

use spillway_ir::Format;

/// The format that a type id stands for, or why there is none.
pub fn format(id: u32) -> Result<Format, String> {
    Ok(match id {
        0 => Format::F32,
        1 => Format::F16,
        2 => Format::Q4_0,
        3 => Format::Q4_1,
        6 => Format::Q5_0,
        7 => Format::Q5_1,
        8 => Format::Q8_0,
        10 => Format::Q2K,
        11 => Format::Q3K,
        12 => Format::Q4K,
        13 => Format::Q5K,
        14 => Format::Q6K,
        16 => Format::Iq2Xxs,
        17 => Format::Iq2Xs,
        18 => Format::Iq3Xxs,
        19 => Format::Iq1S,
        20 => Format::Iq4Nl,
        21 => Format::Iq3S,
        22 => Format::Iq2S,
        23 => Format::Iq4Xs,
        29 => Format::Iq1M,
        30 => Format::Bf16,
        34 => Format::Tq1_0,
        35 => Format::Tq2_0,
        39 => Format::Mxfp4,
        40 => Format::Nvfp4,
        42 => Format::Q2_0,
        43 => Format::Fp8Row,
        // Forks disagree on the id, and one gives 46 to the larger TQ4_1S. The tensor's size settles it.
        45 | 46 => Format::Tq3_1S,
        _ => return Err(unsupported(id)),
    })
}

/// The id to write a format under.
pub fn gguf_type_id(wanted: Format) -> Option<u32> {
    (0..64).find(|&id| format(id) == Ok(wanted))
}

fn unsupported(id: u32) -> String {
    let name = match id {
        4 => {
            return "has type 4, which was Q4_2 and then Ollama's first MXFP4; download or pull the model again".into();
        }
        5 => "Q4_3",
        9 => "Q8_1",
        15 => "Q8_K",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        31 => "Q4_0_4_4",
        32 => "Q4_0_4_8",
        33 => "Q4_0_8_8",
        36 => "IQ4_NL_4_4",
        37 => "IQ4_NL_4_8",
        38 => "IQ4_NL_8_8",
        41 => "Q1_0",
        _ => return format!("has the unknown type {id}; choose another quantization of the model"),
    };
    format!("has type {name} ({id}), which is not supported; choose another quantization of the model")
}
