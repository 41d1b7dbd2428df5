/** The bar that appears under a selection. */
import type { KeyJson } from '../../present.js'
import { button, h, setText } from '../kit/dom.js'
import { mayChange } from '../kit/session.js'
import { countOf } from '../kit/words.js'
import type { Filter } from '../list/filter.js'
import type { Selection } from '../list/selection.js'
import { ManyDialog } from './dialog.js'

interface Listing {
  readonly filter: Filter
  /** More keys may match than are shown. */
  readonly hasMore: boolean
}

export function isSelectable({ state }: KeyJson): boolean {
  return state === 'unknown' && mayChange()
}

export function selectionBar(selection: Selection, listing: () => Listing): { element: HTMLElement; draw(): void } {
  const count = h('b', { role: 'status' })
  const all = button('Select all that match', 'quiet link', () => selection.takeAllMatching())
  const settle = (text: string, className: string, outcome: 'executed' | 'not-executed'): HTMLElement =>
    button(text, className, () => new ManyDialog(outcome, selection, listing().filter).open())
  const element = h(
    'section',
    { className: 'card row selection', ariaLabel: 'Selection', hidden: true },
    h(
      'div',
      { className: 'row' },
      count,
      all,
      button('Clear', 'quiet link', () => selection.clear()),
    ),
    h(
      'div',
      { className: 'row actions' },
      settle('Executed…', 'primary', 'executed'),
      settle('Not executed…', '', 'not-executed'),
    ),
  )
  function draw(): void {
    const { keys, isAllMatching } = selection
    element.hidden = keys.length === 0
    all.hidden = isAllMatching || !listing().hasMore
    setText(count, isAllMatching ? 'All unknown keys that match' : countOf(keys.length, 'key'))
  }
  return { element, draw }
}
