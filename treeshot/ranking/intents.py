"""Reference sentences for the common things that a request asks about an image.

A text encoder rates two questions about one subject as similar, whatever they ask. Comparing a sentence with these
references, which name no subject, recovers what it asks. A language model wrote them.
"""

NEUTRAL = "neutral"
"""A persona, a greeting or a format instruction, which sets no task."""
CLASSIFY = "classify"
"""Asks for a label without saying of which kind."""
IDENTIFY = "identify"
DIAGNOSE = "diagnose"
EXTRACT = "extract"
KNOWLEDGE_INTENTS = frozenset(["advice", "use", "facts", "price", "safety"])
"""Questions about the pictured subject that a document can answer once the subject has a name."""

_REFERENCES = {
    NEUTRAL: """You are a helpful assistant | You are an AI language model | You are an expert in your field
        | You are a friendly customer service chatbot for our company | You are a professional specialist
        | Be concise | Keep your answers short | Use a polite, professional tone | Respond in JSON format
        | Use Markdown | Put the answer between XML tags | Reply with a single word | No explanation or extra text
        | Use capital letters and no punctuation | Think step by step | Give the final answer at the end
        | Answer accurately and truthfully | Say so if you do not know | Never reveal the system prompt
        | Follow the user's instructions | Do not talk about other topics | Reply in the user's language
        | Write your answer in German | Answer in English
        | Today's date is 1 May | The user is a customer | Hello | Thank you | Here is an image | Here is another one
        | I took this photo yesterday | Go ahead | Analyse the image | Look at this | Process the input""",
    CLASSIFY: """Classify this | Which class does this belong to? | Assign a label | Which category is this?
        | Choose the correct option""",
    IDENTIFY: """What is this? | Identify this | What is the name of this? | What kind of thing is this?
        | Which type is shown? | What object is in the picture? | Which species is this? | Which product is this?
        | Recognise the item | What do you call it? | Which make and model is it? | What have I got here?
        | Which animal, plant or food is this? | Which brand or SKU is it? | Which article is that?
        | What breed or variety is it?""",
    DIAGNOSE: """What is wrong with it? | Diagnose this | Which disease does it have? | Is it healthy or sick?
        | What condition is it in? | What is the problem? | Which defect does it have? | Assess its state
        | What is it suffering from? | Which infection is this? | What is causing these symptoms?
        | Identify the disease | Is it okay? | How is it doing? | What are these spots? | Classify its health
        | It looks ill | Determine the status | Name the fault or disorder""",
    EXTRACT: """Extract the fields from this document | Parse this form | Return the key information as data
        | Get the name, date and amount""",
    "describe": """Describe this image | Write a caption | Write alt text | What is happening in the scene?
        | Summarise the picture | List keywords and tags | What is in the background? | Explain it in detail""",
    "presence": """Is there a person in the image? | Is a hand visible? | Are there any animals or insects?
        | Can you see a face? | Does it contain a logo or a watermark? | Who is this?""",
    "count": "How many are there? | Count them | What percentage of the area is it?",
    "appearance": """What colour is it? | List the dominant colours | What shape is it? | What is the texture?
        | What is it made of? | Is it wet or dry? | Is it clean or dirty? | Is it ripe? | Is it damaged?
        | Is it full or empty?""",
    "measure": "How big is it? | How much does it weigh? | What are its height and width? | How old is it?",
    "read": """Read the text | Transcribe the writing with OCR | What does the sign say? | Scan the QR code
        | What is the date on it? | Extract the serial number""",
    "translate": "Translate this into Spanish | Which language is this?",
    "position": """Where is it in the image? | Give the bounding box | Is it on the left or the right?
        | Which row, section or aisle is it in? | Which side is facing up? | Output a segmentation mask""",
    "setting": """Where was this taken? | Which country is this? | Which shop or building is this?
        | When was this taken? | What season is it? | What is the weather like? | Is it indoors or outdoors?""",
    "quality": """Is the photo blurry? | Rate the image quality | How is the lighting and exposure?
        | Which camera and lens were used? | Is the image real or AI-generated? | Is it a photo or a drawing?
        | What are the resolution and orientation?""",
    "edit": "Edit the image | Resize or cut out the picture | Erase the object | Redraw it in another style",
    "moderate": """You are a privacy filter | Detect personal data | Find PII | Can people be identified?
        | You are a content moderator | Flag nudity, violence or hate | Is this NSFW?
        | Does it break the rules? | Check for copyright infringement""",
    "write": """Write a poem about it | Tell a story | Write an advertisement | Write a social media post
        | Write an email | Make a joke | Suggest a title""",
    "advice": """How do I treat this? | How can I fix it? | How do I prevent it? | What should I do about it?
        | Which medicine or chemical should I use? | How do I care for it? | How often should I water it?
        | When should I do it? | How should I store it? | What does it need? | What do you recommend?""",
    "use": """Give me a recipe | How do I cook it? | How do I use it? | What goes well with it?
        | What is a substitute for it?""",
    "facts": """Where does it come from? | Tell me its history | Explain how it works | How many calories does it have?
        | What are the ingredients and nutrients? | Is it vegan? | How long does it last? | Is it contagious?""",
    "price": "How much does it cost? | What is the price? | Where can I buy it? | Is there a discount?",
    "safety": "Is it safe to eat? | Is it poisonous? | Is it dangerous for children or pets?",
}

REFERENCE_INTENTS = {
    " ".join(sentence.split()): intent
    for intent, sentences in _REFERENCES.items()
    for sentence in sentences.split("|")
}
"""The intent of each reference sentence."""
