//! The ways in which models mark their reasoning and write calls, and which one a template teaches.

pub(super) const OPEN_CALL: &str = "<tool_call>";
pub(super) const CLOSE_CALL: &str = "</tool_call>";

pub(super) const OPEN_FUNCTION: &str = "<function=";
pub(super) const CLOSE_FUNCTION: &str = "</function>";
pub(super) const OPEN_PARAMETER: &str = "<parameter=";
pub(super) const CLOSE_PARAMETER: &str = "</parameter>";

pub(super) const MISTRAL_CALL: &str = "[TOOL_CALLS]";
pub(super) const MISTRAL_ID: &str = "[CALL_ID]";
pub(super) const MISTRAL_ARGUMENTS: &str = "[ARGS]";

/// What stands before something and after it. Either may be empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marks {
    pub open: &'static str,
    pub close: &'static str,
}

pub(super) const fn marks(open: &'static str, close: &'static str) -> Marks {
    Marks { open, close }
}

pub(super) const THINK: Marks = marks("<think>", "</think>");
const THOUGHTS: [Marks; 3] = [
    THINK,
    marks("[THINK]", "[/THINK]"),
    marks("<|channel>thought", "<channel|>"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplySyntax {
    pub thought: Marks,
    pub calls: CallSyntax,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallSyntax {
    /// `<tool_call>{"name": …, "arguments": {…}}</tool_call>`
    Json,
    /// `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`
    Xml,
    /// This marker, then a JSON list of calls to the end of the reply.
    List(&'static str),
    /// The whole reply is `{"name": …, "parameters": {…}}`.
    Bare,
    /// `[TOOL_CALLS]NAME[ARGS]{…}`, perhaps with an id before `[ARGS]`.
    Named,
    Tags(&'static Tags),
    Invocations(&'static Invocations),
    Channels(&'static Channels),
}

/// Tags around a call's name and around each key and value. A string stands as it is, and any other
/// value as JSON.
#[derive(Debug, PartialEq, Eq)]
pub struct Tags {
    pub block: Marks,
    pub name: Marks,
    pub key: Marks,
    pub value: Marks,
    /// If a key says what its value is: what follows it for a string, and for JSON.
    pub kinds: Option<[&'static str; 2]>,
    /// Of one call. Empty where each has a block of its own.
    pub end: &'static str,
}

/// GLM's and Laguna's.
pub const KEY_VALUE_TAGS: Tags = Tags {
    block: marks(OPEN_CALL, CLOSE_CALL),
    name: marks("", ""),
    key: marks("<arg_key>", "</arg_key>"),
    value: marks("<arg_value>", "</arg_value>"),
    kinds: None,
    end: "",
};

/// MiniMax's.
pub const INVOKE_TAGS: Tags = Tags {
    block: marks("<minimax:tool_call>", "</minimax:tool_call>"),
    name: marks("<invoke name=\"", "\">"),
    key: marks("<parameter name=\"", "\">"),
    value: marks("", "</parameter>"),
    kinds: None,
    end: "</invoke>",
};

/// DeepSeek's from V3.2 on.
const DSML: Tags = Tags {
    block: marks("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
    name: marks("<｜DSML｜invoke name=\"", "\">"),
    key: marks("<｜DSML｜parameter name=\"", "\""),
    value: marks("", "</｜DSML｜parameter>"),
    kinds: Some([" string=\"true\">", " string=\"false\">"]),
    end: "</｜DSML｜invoke>",
};
const LATER_DSML: Tags = Tags {
    block: marks("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"),
    ..DSML
};

/// A call is a function's name and its arguments, as in a program.
#[derive(Debug, PartialEq, Eq)]
pub struct Invocations {
    pub block: Marks,
    /// Around all the calls of a block.
    pub list: Marks,
    pub separator: &'static str,
    pub name: Marks,
    /// Without one, the arguments are a JSON object.
    pub notation: Option<Notation>,
    /// Of one call.
    pub end: &'static str,
    /// With this token the model hands over to the tools.
    pub stop: Option<&'static str>,
}

/// Keys without quotes, and values as in Python or JSON.
#[derive(Debug, PartialEq, Eq)]
pub struct Notation {
    pub brackets: Marks,
    pub assign: &'static str,
    pub comma: &'static str,
    /// Stands on both sides of a string, in which nothing is escaped.
    pub quote: Option<&'static str>,
    /// Keys are in alphabetical order, and not in the schema's.
    pub sorted: bool,
}

impl Invocations {
    /// Otherwise nothing ends a call but its block.
    pub(super) fn shares_block(&self) -> bool {
        !(self.list.close.is_empty() && self.end.is_empty())
    }
}

/// Gemma 4's.
const BRACED: Invocations = Invocations {
    block: marks("<|tool_call>", "<tool_call|>"),
    list: marks("", ""),
    separator: "",
    name: marks("call:", ""),
    notation: Some(Notation {
        brackets: marks("{", "}"),
        assign: ":",
        comma: ",",
        quote: Some("<|\"|>"),
        sorted: true,
    }),
    end: "",
    stop: Some("<|tool_response>"),
};

/// LFM2's.
const PYTHONIC: Invocations = Invocations {
    block: marks("<|tool_call_start|>", "<|tool_call_end|>"),
    list: marks("[", "]"),
    separator: ", ",
    name: marks("", ""),
    notation: Some(Notation {
        brackets: marks("(", ")"),
        assign: "=",
        comma: ", ",
        quote: None,
        sorted: false,
    }),
    end: "",
    stop: None,
};

/// Nemotron Nano 2's.
const LISTED: Invocations = Invocations {
    block: marks("<TOOLCALL>", "</TOOLCALL>"),
    name: marks("{\"name\": \"", "\", \"arguments\": "),
    notation: None,
    end: "}",
    ..PYTHONIC
};

/// DeepSeek V3.1's.
const SEPARATED: Invocations = Invocations {
    block: marks("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    list: marks("", ""),
    separator: "",
    name: marks("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"),
    notation: None,
    end: "<｜tool▁call▁end｜>",
    stop: None,
};

/// DeepSeek V3's and R1's.
const FENCED: Invocations = Invocations {
    separator: "\n",
    name: marks("<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n"),
    end: "\n```<｜tool▁call▁end｜>",
    ..SEPARATED
};

/// Starts each message of a reply but the first, which the prompt has started.
pub(super) const NEXT_MESSAGE: &str = "<|start|>assistant";
pub(super) const END_OF_HEADER: &str = "<|message|>";

/// A reply is a row of messages, each with a header that says what it is or whom it is for.
#[derive(Debug, PartialEq, Eq)]
pub struct Channels {
    /// From the header of reasoning to the start of the next message.
    pub thought: Marks,
    /// The word of a header that makes its message reasoning.
    pub reasoning: &'static str,
    /// The header of an answer.
    pub answer: &'static str,
    /// The header of a call, around the function's name.
    pub call: Marks,
    /// What a function's name has before it as a recipient.
    pub namespace: &'static str,
    /// How a call's message is written. Without these it is the arguments' JSON.
    pub tags: Option<&'static Tags>,
    /// Ends a message that another follows.
    pub end: &'static str,
    /// Each ends the turn.
    pub stops: &'static [&'static str],
}

/// gpt-oss's.
pub const HARMONY: Channels = Channels {
    thought: marks(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
    ),
    reasoning: "<|channel|>analysis",
    answer: "<|channel|>final<|message|>",
    call: marks(
        "<|channel|>commentary to=functions.",
        " <|constrain|>json<|message|>",
    ),
    namespace: "functions.",
    tags: None,
    end: "<|end|>",
    stops: &["<|return|>", "<|call|>"],
};

/// Muse Glimmer's.
pub const ATEM: Channels = Channels {
    thought: marks(" to=self<|message|>", "<|eom|><|start|>assistant"),
    reasoning: "to=self",
    answer: " to=user<|message|>",
    call: marks(" to=", "<|message|>"),
    namespace: "",
    tags: Some(&Tags {
        block: marks("<atem:function_calls>", "</atem:function_calls>"),
        name: marks("<atem:invoke name=\"", "\">"),
        key: marks("<atem:parameter name=\"", "\">"),
        value: marks("", "</atem:parameter>"),
        kinds: None,
        end: "</atem:invoke>",
    }),
    end: "<|eom|>",
    stops: &["<|eot|>"],
};

/// The first whose words all stand in a template's source is the one that it teaches.
const TAUGHT: &[(&[&str], CallSyntax)] = &[
    (&[HARMONY.thought.open], CallSyntax::Channels(&HARMONY)),
    (&[ATEM.thought.open], CallSyntax::Channels(&ATEM)),
    (&["tools", OPEN_CALL, OPEN_FUNCTION], CallSyntax::Xml),
    (
        &["tools", OPEN_CALL, KEY_VALUE_TAGS.key.open],
        CallSyntax::Tags(&KEY_VALUE_TAGS),
    ),
    (&["tools", OPEN_CALL], CallSyntax::Json),
    (
        &["tools", INVOKE_TAGS.block.open],
        CallSyntax::Tags(&INVOKE_TAGS),
    ),
    (
        &["tools", "<|tool_call|>"],
        CallSyntax::List("<|tool_call|>"),
    ),
    (
        &["tools", MISTRAL_CALL, MISTRAL_ARGUMENTS],
        CallSyntax::Named,
    ),
    (&["tools", MISTRAL_CALL], CallSyntax::List(MISTRAL_CALL)),
    (&["tools", "ipython"], CallSyntax::Bare),
    (&["｜DSML｜", "function_calls>"], CallSyntax::Tags(&DSML)),
    (&["｜DSML｜"], CallSyntax::Tags(&LATER_DSML)),
    (&[BRACED.block.open], CallSyntax::Invocations(&BRACED)),
    (&[PYTHONIC.block.open], CallSyntax::Invocations(&PYTHONIC)),
    (&["List of tools: "], CallSyntax::Invocations(&PYTHONIC)),
    (&[LISTED.block.open], CallSyntax::Invocations(&LISTED)),
    (
        &[FENCED.block.open, "```json"],
        CallSyntax::Invocations(&FENCED),
    ),
    (&[SEPARATED.block.open], CallSyntax::Invocations(&SEPARATED)),
];

impl CallSyntax {
    /// The syntax that a chat template teaches its model, if kgen knows it.
    pub(super) fn of_template(source: &str) -> Option<Self> {
        let is_taught = |words: &[&str]| words.iter().all(|word| source.contains(word));
        TAUGHT.iter().find(|it| is_taught(it.0)).map(|it| it.1)
    }

    pub(super) fn opener(self) -> Option<&'static str> {
        match self {
            Self::Json | Self::Xml => Some(OPEN_CALL),
            Self::List(marker) => Some(marker),
            Self::Named => Some(MISTRAL_CALL),
            Self::Tags(tags) => Some(tags.block.open),
            Self::Invocations(it) => Some(it.block.open),
            Self::Bare | Self::Channels(_) => None,
        }
    }

    /// A model whose syntax has none may still slip into the usual tags.
    pub(super) fn closer(self) -> &'static str {
        match self {
            Self::Tags(tags) => tags.block.close,
            Self::Invocations(it) => it.block.close,
            _ => CLOSE_CALL,
        }
    }

    fn markers(self) -> Vec<&'static str> {
        let both = |it: Marks| [it.open, it.close];
        match self {
            Self::Json | Self::Xml => vec![OPEN_CALL, CLOSE_CALL],
            Self::List(marker) => vec![marker],
            Self::Bare => Vec::new(),
            Self::Named => vec![MISTRAL_CALL, MISTRAL_ID, MISTRAL_ARGUMENTS],
            Self::Tags(tags) => {
                let pairs = [tags.block, tags.name, tags.key, tags.value].map(both);
                [pairs.as_flattened(), &[tags.end]].concat()
            }
            Self::Invocations(it) => {
                let quote = it.notation.as_ref().and_then(|it| it.quote);
                [
                    &both(it.block)[..],
                    &both(it.name),
                    &[it.end],
                    quote.as_slice(),
                ]
                .concat()
            }
            Self::Channels(channels) => {
                let inner = channels.tags.map(|tags| Self::Tags(tags).markers());
                [&both(channels.call)[..], &inner.unwrap_or_default()].concat()
            }
        }
    }
}

impl From<CallSyntax> for ReplySyntax {
    /// With the usual marks of reasoning.
    fn from(calls: CallSyntax) -> Self {
        let thought = match calls {
            CallSyntax::Channels(channels) => channels.thought,
            _ => THINK,
        };
        Self { thought, calls }
    }
}

impl ReplySyntax {
    /// `None` if the template has no marks of reasoning.
    pub(super) fn with_reasoning(source: &str, calls: CallSyntax) -> Option<Self> {
        let is_used = |it: &Marks| source.contains(it.open) || source.contains(it.close);
        let mut known = [Self::from(calls).thought].into_iter().chain(THOUGHTS);
        known.find(is_used).map(|thought| Self { thought, calls })
    }

    pub(super) fn channels(self) -> Option<&'static Channels> {
        match self.calls {
            CallSyntax::Channels(channels) => Some(channels),
            _ => None,
        }
    }

    /// The texts that a reply is parted at.
    pub(super) fn markers(self) -> Vec<&'static str> {
        [
            vec![self.thought.open, self.thought.close],
            self.calls.markers(),
        ]
        .concat()
    }

    /// Ends reasoning as the model would.
    pub fn end_of_reasoning(self) -> String {
        let gap = if self.channels().is_some() { "" } else { "\n" };
        [gap, self.thought.close].concat()
    }
}
