//! Sliding-window attention: which layers have it, and its size.

use spillway_checkpoint::{Result, Settings};

use crate::builder::layer_types;
use crate::layers::attention::FULL_ATTENTION;

const SIZE: &str = "sliding_window";
const SWITCH: &str = "use_sliding_window";
pub const SLIDING_ATTENTION: &str = "sliding_attention";

/// By default no layer slides.
#[derive(Clone, Default)]
pub struct SlidingWindows {
    size: Option<usize>,
    slides: Vec<bool>,
}

impl SlidingWindows {
    /// For architectures without a window. One that is switched off or spans the whole context is harmless.
    pub fn refuse(config: &Settings, max_context: usize) -> Result<()> {
        config.only(SWITCH, &[false])?;
        let switched_off = config.get(SWITCH)? == Some(false);
        if !switched_off && config.get::<usize>(SIZE)?.is_some_and(|window| window < max_context) {
            return Err(config.refuse(SIZE, "this architecture has no sliding-window attention"));
        }
        Ok(())
    }

    /// The size of the window, unless it is absent or null.
    pub fn size(config: &Settings) -> Result<Option<usize>> {
        config.get::<f64>(SIZE)?.map(|_| config.size(SIZE, None)).transpose()
    }

    /// The size of Qwen's window, which has a switch.
    pub fn switched_size(config: &Settings) -> Result<Option<usize>> {
        if config.flag(SWITCH)? { Self::size(&config.with_defaults(r#"{"sliding_window": 4096}"#)?) } else { Ok(None) }
    }

    /// `layer_types` says which layers slide, or without it `usual` does.
    pub fn by_layer(config: &Settings, size: Option<usize>, usual: impl Fn(usize) -> bool) -> Result<Self> {
        let slides: Vec<bool> = match layer_types(config, &[FULL_ATTENTION, SLIDING_ATTENTION])? {
            Some(types) => types.iter().map(|kind| kind == SLIDING_ATTENTION).collect(),
            None if size.is_none() => Vec::new(),
            None => (0..config.size("num_hidden_layers", None)?).map(usual).collect(),
        };
        if size.is_none() && slides.contains(&true) {
            return Err(config.refuse("layer_types", format_args!("some layers slide, but {SIZE} is null or off")));
        }
        Ok(Self { size, slides })
    }

    /// For architectures whose layers are all alike.
    pub fn everywhere(config: &Settings, size: Option<usize>) -> Result<Self> {
        layer_types(config, &[if size.is_some() { SLIDING_ATTENTION } else { FULL_ATTENTION }])?;
        Self::by_layer(config, size, |_| true)
    }

    /// Dense Qwen models slide from layer `max_window_layers` on.
    pub fn in_late_layers(config: &Settings) -> Result<Self> {
        let first = config.get("max_window_layers")?.unwrap_or(28);
        Self::by_layer(config, Self::switched_size(config)?, |layer| layer >= first)
    }

    /// Whether each layer slides. It is empty if there is no window.
    pub fn pattern(&self) -> &[bool] {
        &self.slides
    }

    pub fn of(&self, layer: usize) -> Option<usize> {
        self.size.filter(|_| self.slides[layer])
    }
}
