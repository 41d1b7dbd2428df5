/** The keys that are ticked, and the bar that offers a verdict on them. */

import type { KeyJson } from '../../present.js'
import { mayChange, nameOf } from '../kit/api.js'
import { button, errorBox, h, setText } from '../kit/dom.js'
import { countOf } from '../kit/words.js'
import { exactQueriesOf, type Filter, findEach, queryOf } from './filter.js'
import { ManyDialog } from './settle-many.js'

/** The page holds each of them, to show its result. */
const MOST_KEYS = 50_000

export function isSelectable({ state }: KeyJson): boolean {
  return state === 'unknown' && mayChange()
}

/** It outlasts a look at one of its keys. */
export class Selection {
  /** It has taken the keys that match but are not shown, or is looking for them. */
  rest: 'left' | 'finding' | 'taken' = 'left'
  onChange: () => void = () => {}
  /** Each key as it was when it was ticked, so that a verdict is refused if it has had another attempt since. */
  private readonly ticked = new Map<string, KeyJson>()
  private shown = new Set<string>()
  private finding = new AbortController()

  get keys(): KeyJson[] {
    return [...this.ticked.values()]
  }

  has(key: KeyJson): boolean {
    return this.ticked.has(nameOf(key))
  }

  set(keys: readonly KeyJson[], isTicked: boolean): void {
    for (const key of keys) {
      if (!isTicked) this.ticked.delete(nameOf(key))
      else if (!this.has(key)) this.ticked.set(nameOf(key), key)
    }
    if (this.ticked.size === 0) {
      this.finding.abort()
      this.rest = 'left'
    }
    this.onChange()
  }

  clear(): void {
    this.set(this.keys, false)
  }

  /** Ticks the keys that match now. One that comes later is left, since nobody has asked the provider about it. */
  async takeAllMatching(filter: Filter): Promise<void> {
    this.finding = new AbortController()
    const { signal } = this.finding
    const queries = [...exactQueriesOf(filter), queryOf(filter)].map((query) => ({ ...query, state: 'unknown' }))
    const unticked = [...this.shown].filter((name) => !this.ticked.has(name))
    this.rest = 'finding'
    this.onChange()
    try {
      const { keys, isWhole } = await findEach(queries, MOST_KEYS, signal)
      const advice = 'Narrow the filter, or use “unavez keys resolve”.'
      if (!isWhole) throw new Error(`More than ${MOST_KEYS.toLocaleString()} keys match. ${advice}`)
      signal.throwIfAborted()
      this.rest = 'taken'
      // A key that was unticked while the others were being found stays so.
      const isWanted = (name: string): boolean => !this.shown.has(name) || unticked.includes(name)
      this.set(
        keys.filter((key) => isWanted(nameOf(key))),
        true,
      )
    } catch (error) {
      if (signal.aborted) return
      this.rest = 'left'
      this.onChange()
      throw error
    }
  }

  /** A key that has left the list is no longer selected. */
  keepAmong(shown: readonly KeyJson[]): void {
    const names = new Set(shown.map(nameOf))
    const gone = this.keys.filter((key) => this.shown.has(nameOf(key)) && !names.has(nameOf(key)))
    this.shown = names
    this.set(gone, false)
  }
}

interface Listing {
  readonly filter: Filter
  /** More keys may match than are shown. */
  readonly hasMore: boolean
}

export function selectionBar(selection: Selection, listing: () => Listing): { element: HTMLElement; draw(): void } {
  const count = h('b', { role: 'status' })
  const problem = errorBox()
  const all = button('Select all that match', 'quiet link', () => {
    selection.takeAllMatching(listing().filter).catch((error: Error) => setText(problem, error.message))
  })
  const settle = (text: string, className: string, outcome: 'executed' | 'not-executed'): HTMLButtonElement =>
    button(text, className, () =>
      new ManyDialog(outcome, selection.keys, listing().filter, () => selection.clear()).open(),
    )
  const verdicts = [settle('Executed…', 'primary', 'executed'), settle('Not executed…', '', 'not-executed')]
  const clear = button('Clear', 'quiet link', () => selection.clear())
  const element = h(
    'section',
    { className: 'card row selection', ariaLabel: 'Selection', hidden: true },
    problem,
    h('div', { className: 'row' }, count, all, clear),
    h('div', { className: 'row', id: 'verdicts' }, ...verdicts),
  )
  function draw(): void {
    const { keys, rest } = selection
    element.hidden = keys.length === 0
    all.hidden = rest !== 'left' || !listing().hasMore
    for (const verdict of verdicts) verdict.disabled = rest === 'finding'
    if (rest === 'finding' || element.hidden) setText(problem, '')
    setText(count, rest === 'finding' ? 'Finding the keys…' : countOf(keys.length, 'key'))
  }
  return { element, draw }
}
