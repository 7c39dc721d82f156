// Prompts for the speculation section. An edit's answer repeats most of its prompt, and a chat's repeats little.

const edit = (request: string, language: string, code: string) =>
  `${request} Reply with the whole file.\n\n\`\`\`${language}\n${code.trim()}\n\`\`\``;

export const CODE_EDITS = [
  edit(
    "Rename the class Inventory to Stockroom.",
    "python",
    `
class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, quantity):
        if quantity <= 0:
            raise ValueError("quantity must be positive")
        self.items[name] = self.items.get(name, 0) + quantity

    def remove(self, name, quantity):
        if self.items.get(name, 0) < quantity:
            raise KeyError(f"not enough {name} in stock")
        self.items[name] -= quantity
        if self.items[name] == 0:
            del self.items[name]

    def total(self):
        return sum(self.items.values())`,
  ),
  edit(
    "Change every var to const or let.",
    "javascript",
    `
function groupByDay(events) {
  var days = new Map();
  for (var i = 0; i < events.length; i++) {
    var event = events[i];
    var key = event.time.toISOString().slice(0, 10);
    if (!days.has(key)) {
      days.set(key, []);
    }
    days.get(key).push(event);
  }
  var sorted = Array.from(days.keys()).sort();
  return sorted.map((day) => ({ day, events: days.get(day) }));
}`,
  ),
  edit(
    "Add a docstring to each function.",
    "python",
    `
import csv

def read_scores(path):
    with open(path, newline="") as file:
        return [(row["name"], float(row["score"])) for row in csv.DictReader(file)]

def best_students(scores, count=3):
    ranked = sorted(scores, key=lambda pair: pair[1], reverse=True)
    return [name for name, _ in ranked[:count]]

def write_report(path, names):
    with open(path, "w") as file:
        for place, name in enumerate(names, start=1):
            file.write(f"{place}. {name}\\n")`,
  ),
  edit(
    "Fix the bug: the loop must also run when low equals high.",
    "c",
    `
int find_index(const int *values, int count, int wanted) {
    int low = 0;
    int high = count - 1;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (values[middle] == wanted) {
            return middle;
        } else if (values[middle] < wanted) {
            low = middle + 1;
        } else {
            high = middle - 1;
        }
    }
    return -1;
}`,
  ),
];

export const CHATS = [
  "Why do leaves change colour in autumn?",
  "Give me some advice for my first week at a new job.",
  "Write a short email that asks my landlord to repair the heating.",
  "What is the difference between a process and a thread?",
  "Tell me a short story about a lighthouse keeper.",
  "How do I cook rice without a rice cooker?",
  "What should I see on a weekend in Lisbon?",
  "Explain what a database index is for.",
  "Write a thank-you note to a teacher who is retiring.",
  "Is it better to rent or to buy a home?",
  "Why did the Roman Empire fall?",
  "My laptop has become slow. What can I do?",
];

/** Long enough for an engine to compile its hot code, and to learn what its steps cost. */
export const WARM_UP = { prompt: "Describe a walk along a river.", tokens: 64 };

const TOPICS = `inflation vaccines tides chess recycling jazz volcanoes democracy photosynthesis encryption sourdough gravity
  insurance origami glaciers antibiotics sonnets batteries migration compilers meditation rainbows mortgages evolution
  sailing radar beekeeping probability fossils yoga elections magnets`;

export const BATCH_CHATS = TOPICS.split(/\s+/).map((topic) => `Explain ${topic} to a beginner.`);
