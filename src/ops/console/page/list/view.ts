/** The list of keys, with its search box and its filter's fields, under the figures for the whole store. */

import type { Summary } from '../../summary.js'
import { get, nameOf } from '../kit/api.js'
import { button, errorBox, h, redrawing, setText } from '../kit/dom.js'
import { refreshNow, type View } from '../kit/live.js'
import { markIn, type Position, positionAt, returnTo, savePosition } from '../kit/position.js'
import { keyboardHelp } from '../kit/shortcuts.js'
import {
  exactQueriesOf,
  type Filter,
  type Found,
  filterIn,
  findEach,
  findInOrder,
  hashOf,
  isOrdered,
  joined,
  LISTINGS,
  type Listed,
  PAGE_SIZE,
} from './filter.js'
import { figuresOf, Overview } from './overview.js'
import { isSelectable, Selection, selectionBar } from './selection.js'
import { type Emptiness, noRows, type Status, warningsOf } from './status.js'
import { KeyTable } from './table.js'
import { type Tools, toolsFor } from './tools.js'

/** All that one refresh learns. It is drawn at once, so that figures and rows are of one moment. */
interface Reading {
  readonly summary: Summary
  readonly exact: Found
  /** Undefined while a search is still looking for the keys that merely contain its text. */
  readonly others: Listed | undefined
}

const selection = new Selection()

export class ListView implements View {
  readonly title = 'Keys'
  readonly nodes: readonly Node[]

  private filter: Filter
  /** The fields hold what cannot be searched for, so `filter` is not what the operator sees. */
  private isUnsound: boolean
  private wanted: number
  /** The filter whose rows are drawn in full. */
  private drawnFilter: Filter | undefined
  private positionToFind: Position | undefined

  private readonly overview = new Overview()
  private readonly table = new KeyTable(selection)
  private readonly tools: Tools
  private readonly heading = h('h1', { tabIndex: -1 })
  private readonly addressProblem = errorBox()
  private readonly warnings = h('div', { className: 'stack' })
  private readonly order = h('p', { className: 'callout order' })
  private readonly empty = h('div')
  private readonly shown = h('span', { className: 'soft', role: 'status' })
  private readonly more = button('Show more', '', () => this.showMore())
  private readonly foot = h('div', { className: 'row foot', hidden: true }, this.shown, keyboardHelp(), this.more)
  private readonly drawWarnings = redrawing(this.warnings, warningsOf)
  private readonly drawEmpty = redrawing(this.empty, (status: Emptiness) => [noRows(status)])

  constructor(place: URLSearchParams) {
    const { filter, problem } = filterIn(place)
    this.filter = filter
    this.addressProblem.textContent = problem
    this.positionToFind = positionAt('list', hashOf(filter))
    this.wanted = this.positionToFind?.wanted[0] ?? PAGE_SIZE
    if (!this.positionToFind) selection.clear()

    const bar = selectionBar(selection, () => ({ filter: this.filter, hasMore: !this.more.hidden }))
    selection.onChange = () => {
      this.table.drawSelection()
      bar.draw()
    }
    this.tools = toolsFor(this.heading, filter, (next) => this.change(next))
    this.isUnsound = !this.tools.isSound()
    this.heading.textContent = headingOf(filter)
    this.drawEmpty(this.isUnsound ? 'unsound' : 'loading')
    const rows = [this.order, this.empty, this.table.element, this.foot]
    const list = h('section', { className: 'card' }, this.tools.element, ...rows)
    this.nodes = [this.addressProblem, this.warnings, this.overview.element, list, bar.element]
  }

  async refresh(signal: AbortSignal): Promise<void> {
    const { filter, wanted, isUnsound } = this
    const isNewSearch = this.drawnFilter !== filter && !this.positionToFind
    const quick = Promise.all([
      get<Summary>('summary', {}, signal),
      findEach(isUnsound ? [] : exactQueriesOf(filter), wanted, signal),
    ]).then(([summary, exact]): Reading => {
      const reading = { summary, exact, others: undefined }
      // Exact matches come from an index, and need not wait for a search that reads every key.
      if (isNewSearch && exact.keys.length > 0 && !signal.aborted) this.draw(reading)
      return reading
    })
    const [reading, others] = await Promise.all([quick, isUnsound ? undefined : findInOrder(filter, wanted, signal)])
    if (signal.aborted) return
    this.draw({ ...reading, others })
    this.drawnFilter = filter
    returnTo(this.table.element, this.positionToFind?.mark)
    this.positionToFind = undefined
  }

  doubt(): void {
    this.overview.doubt()
    this.drawEmpty('failing')
  }

  leave(): void {
    if (this.positionToFind) return
    savePosition('list', { hash: hashOf(this.filter), wanted: [this.wanted], mark: markIn(this.table.element) })
  }

  private change(given: Filter | undefined): void {
    const isSame = given ? !this.isUnsound && hashOf(given) === hashOf(this.filter) : this.isUnsound
    if (isSame) return
    const filter = given ?? this.filter
    this.filter = filter
    this.isUnsound = !given
    this.wanted = PAGE_SIZE
    this.positionToFind = undefined
    this.addressProblem.textContent = ''
    history.replaceState(null, '', hashOf(filter))
    selection.clear()
    this.table.setBookmark(undefined)
    // The previous filter's rows must not be mistaken for this one's, or be selected.
    this.table.element.inert = true
    setText(this.shown, 'Searching…')
    this.drawEmpty('loading')
    refreshNow()
  }

  private showMore(): void {
    this.wanted += PAGE_SIZE
    this.table.rows().at(-1)?.link.focus({ preventScroll: true })
    refreshNow()
  }

  private draw({ summary, exact, others }: Reading): void {
    const { filter } = this
    const found = others ? joined([exact, others]) : { ...exact, isWhole: false }
    const exactNames = new Set(exact.keys.map(nameOf))
    const rows = found.keys.map((key) => ({
      key,
      isExact: exactNames.has(nameOf(key)),
      showsState: key.state !== filter.state,
      isSelectable: isSelectable(key),
    }))
    const { unreadable, isWhole } = found
    const status: Status = { filter, store: summary.store, unreadable, unreadableInCount: summary.unreadable, isWhole }

    setText(this.heading, headingOf(filter))
    this.overview.draw(figuresOf(summary, filter, found))
    this.tools.offerCauses(summary.causes)
    this.drawWarnings(status)
    this.drawEmpty(this.isUnsound ? 'unsound' : status)
    setText(this.order, others?.sortedAmong ? partialOrder(others.sortedAmong) : '')
    this.empty.hidden = rows.length > 0
    this.foot.hidden = this.isUnsound || (rows.length === 0 && isWhole)
    this.more.hidden = isWhole
    setText(this.more, rows.length < this.wanted ? 'Look further' : 'Show more')
    const rest = others ? ', with more to look through' : ', and still searching…'
    setText(this.shown, `${rows.length.toLocaleString()} shown${isWhole ? '' : rest}`)
    this.table.element.inert = false
    this.table.draw(rows, found.now)
  }
}

function headingOf(filter: Filter): string {
  const { state, search } = filter
  if (search) return 'Search results'
  const title = state === 'unknown' ? 'To settle' : `${LISTINGS[state]} keys`
  return `${title}, ${isOrdered(filter) ? 'oldest' : 'newest'} first`
}

function partialOrder(count: number): string {
  const advice = 'To see the latest, filter by the time of the first request.'
  return `The store may have newer keys: these are the newest of the first ${count.toLocaleString()} found. ${advice}`
}
