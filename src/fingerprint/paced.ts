/** Long work that stops every few milliseconds, so that whoever drives it can let other requests go first. */
export type Paced<Result> = Generator<void, Result, void>

/** Runs work on a body, in turns with other requests if it is long. */
export type Pace = <Result>(work: Paced<Result>) => Result | Promise<Result>

/** How many characters, and how many members or fields, are dealt with between two stops. */
export const STRETCH = { characters: 16_384, items: 1024 } as const

/** Runs the work to its end, without a break. */
export function atOnce<Result>(work: Paced<Result>): Result {
  for (;;) {
    const step = work.next()
    if (step.done) return step.value
  }
}

const TURN_MS = 4

/** Runs the work to its end, a few milliseconds in each of its turns. */
export async function inTurns<Result>(work: Paced<Result>): Promise<Result> {
  for (;;) {
    await nextTurn()
    const until = performance.now() + TURN_MS
    do {
      const step = work.next()
      if (step.done) return step.value
    } while (performance.now() < until)
  }
}

/** Long work takes turns, so that however much of it there is, each turn of the event loop does only one piece. */
const waiting: (() => void)[] = []

export function nextTurn(): Promise<void> {
  return new Promise((resolve) => {
    if (waiting.push(resolve) === 1) setImmediate(giveTurn)
  })
}

function giveTurn(): void {
  waiting.shift()?.()
  if (waiting.length > 0) setImmediate(giveTurn)
}
