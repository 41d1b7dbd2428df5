/** The list of keys, with its search box and its filter's fields, under the figures for the whole store. */

import type { Summary } from '../../summary.js'
import { get, nameOf } from '../kit/api.js'
import { button, errorBox, field, h, redrawing, select, setText } from '../kit/dom.js'
import { refreshNow, type View } from '../kit/live.js'
import { causeOf } from '../kit/words.js'
import {
  exactQueriesOf,
  type Filter,
  type Found,
  filterIn,
  find,
  findEach,
  hashOf,
  joined,
  LISTINGS,
  PAGE_SIZE,
  queryOf,
} from './filter.js'
import { figuresOf, Overview } from './overview.js'
import { isSelectable, selectionBar } from './settle-many.js'
import { keyboardHelp, noRows, type Status, warningsOf } from './status.js'
import { KeyTable, lastPosition, type Position, returnTo, Selection, savePosition } from './table.js'

/** All that one refresh learns. It is drawn at once, so that figures and rows are of one moment. */
interface Reading {
  readonly summary: Summary
  readonly contradicted: Found
  readonly exact: Found
  /** Undefined while a search is still looking for the keys that merely contain its text. */
  readonly others: Found | undefined
}

const selection = new Selection()

export class ListView implements View {
  readonly title = 'Keys'
  readonly nodes: readonly Node[]

  private filter: Filter
  private wanted = PAGE_SIZE
  /** The filter whose rows are drawn in full. */
  private drawnFilter: Filter | undefined
  private positionToFind: Position | undefined

  private readonly overview = new Overview()
  private readonly table = new KeyTable(selection)
  private readonly tools: Tools
  private readonly heading = h('h1', { tabIndex: -1 })
  private readonly addressProblem = errorBox()
  private readonly warnings = h('div', { className: 'stack' })
  private readonly empty = h('div')
  private readonly shown = h('span', { className: 'soft', role: 'status' })
  private readonly more = button('Show more', '', () => this.showMore())
  private readonly foot = h('div', { className: 'row foot', hidden: true }, this.shown, keyboardHelp(), this.more)
  private readonly drawWarnings = redrawing(this.warnings, warningsOf)
  private readonly drawEmpty = redrawing(this.empty, (status: Status | 'loading' | 'failing') => [noRows(status)])

  constructor(place: URLSearchParams) {
    const { filter, problem } = filterIn(place)
    this.filter = filter
    this.addressProblem.textContent = problem
    const position = lastPosition()
    if (position?.hash === hashOf(filter)) [this.positionToFind, this.wanted] = [position, position.wanted]
    else selection.clear()

    const bar = selectionBar(selection, () => ({ filter: this.filter, hasMore: !this.more.hidden }))
    selection.onChange = () => {
      this.table.drawSelection()
      bar.draw()
    }
    this.tools = toolsFor(this.heading, filter, (next) => this.change(next))
    this.heading.textContent = headingOf(filter)
    this.drawEmpty('loading')
    const list = h('section', { className: 'card' }, this.tools.element, this.empty, this.table.element, this.foot)
    this.nodes = [this.addressProblem, this.warnings, this.overview.element, list, bar.element]
  }

  async refresh(signal: AbortSignal): Promise<void> {
    const { filter, wanted } = this
    const isNewSearch = this.drawnFilter !== filter && !this.positionToFind
    const quick = Promise.all([
      get<Summary>('summary', {}, signal),
      find({ contradicted: 'true' }, PAGE_SIZE, signal),
      findEach(exactQueriesOf(filter), wanted, signal),
    ]).then(([summary, contradicted, exact]): Reading => {
      const reading = { summary, contradicted, exact, others: undefined }
      // Exact matches come from an index, and need not wait for a search that reads every key.
      if (isNewSearch && exact.keys.length > 0 && !signal.aborted) this.draw(reading)
      return reading
    })
    const [reading, others] = await Promise.all([quick, find(queryOf(filter), wanted, signal)])
    if (signal.aborted) return
    this.draw({ ...reading, others })
    this.drawnFilter = filter
    if (this.positionToFind) returnTo(this.positionToFind, this.table)
    this.positionToFind = undefined
  }

  doubt(): void {
    this.overview.doubt()
    this.drawEmpty('failing')
  }

  leave(): void {
    if (!this.positionToFind) savePosition(hashOf(this.filter), this.wanted, this.table)
  }

  private change(filter: Filter): void {
    if (hashOf(filter) === hashOf(this.filter)) return
    this.filter = filter
    this.wanted = PAGE_SIZE
    this.positionToFind = undefined
    this.addressProblem.textContent = ''
    history.replaceState(null, '', hashOf(filter))
    selection.clear()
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

  private draw({ summary, contradicted, exact, others }: Reading): void {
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
    this.overview.draw(figuresOf(summary, contradicted, filter, found))
    this.tools.offerCauses(summary.causes)
    this.drawWarnings(status)
    this.drawEmpty(status)
    this.empty.hidden = rows.length > 0
    this.foot.hidden = rows.length === 0 && isWhole
    this.more.hidden = isWhole
    setText(this.more, rows.length < this.wanted ? 'Look further' : 'Show more')
    const rest = others ? ', with more to look through' : ', and still searching…'
    setText(this.shown, `${rows.length.toLocaleString()} shown${isWhole ? '' : rest}`)
    this.table.element.inert = false
    this.table.draw(rows, found.now)
  }
}

function headingOf({ state, search }: Filter): string {
  if (search) return 'Search results'
  return state === 'unknown' ? 'To settle, oldest first' : `${LISTINGS[state]} keys`
}

interface Tools {
  readonly element: HTMLElement
  offerCauses(causes: Summary['causes']): void
}

const TYPING_PAUSE_MS = 250

function toolsFor(title: HTMLElement, first: Filter, onChange: (filter: Filter) => void): Tools {
  const placeholder = 'Label, key, tenant or id'
  const search = h('input', { type: 'search', id: 'search', value: first.search, placeholder, ariaLabel: 'Search' })
  const state = Object.assign(select(LISTINGS, first.state), { ariaLabel: 'State' })
  const cause = select({ [first.cause]: causeOf(first.cause) })
  const route = h('input', { value: first.route, placeholder: 'POST /v1/payouts' })
  const tenant = h('input', { value: first.tenant, autocapitalize: 'off' })
  const [since, until] = [timeInput(first.since), timeInput(first.until)]
  const narrowing = [cause, route, tenant, since, until]
  const panel = h(
    'div',
    { className: 'filters', hidden: narrowing.every(({ value }) => !value) },
    field('Cause', cause),
    field('Route', route),
    field('Tenant', tenant),
    field('First request from', since),
    field('Until', until),
  )
  // Closing the panel empties it, so that no filter works unseen.
  const toggle = button(toggleText(), '', () => {
    panel.hidden = !panel.hidden
    toggle.textContent = toggleText()
    for (const input of narrowing) input.value = ''
    apply()
  })
  const element = h(
    'form',
    { className: 'tools', role: 'search' },
    h('div', { className: 'row' }, title, search, state, toggle),
    panel,
  )

  function toggleText(): string {
    return panel.hidden ? 'Filter' : 'Clear filter'
  }

  let typing: ReturnType<typeof setTimeout> | undefined
  function apply(): void {
    clearTimeout(typing)
    if (!element.isConnected) return
    onChange({
      state: state.value as Filter['state'],
      search: search.value.trim(),
      cause: cause.value,
      route: route.value.trim(),
      tenant: tenant.value.trim(),
      since: since.value && new Date(since.value).toISOString(),
      until: until.value && new Date(until.value).toISOString(),
    })
  }
  element.oninput = ({ target }) => {
    clearTimeout(typing)
    if (target instanceof HTMLSelectElement) apply()
    else typing = setTimeout(apply, TYPING_PAUSE_MS)
  }
  element.onkeydown = (event) => {
    if (event.key !== 'Enter' || !(event.target instanceof HTMLInputElement)) return
    event.preventDefault()
    apply()
  }

  const drawCauses = redrawing<string[]>(cause, (names) =>
    names.map((value) => h('option', { value }, value ? causeOf(value) : 'Any')),
  )
  function offerCauses(causes: Summary['causes']): void {
    const chosen = cause.value
    drawCauses([...new Set(['', chosen, ...causes.map((counted) => counted.cause)])].sort())
    cause.value = chosen
  }
  offerCauses([])
  return { element, offerCauses }
}

/** The field shows the browser's own time. */
function timeInput(iso: string): HTMLInputElement {
  const input = h('input', { type: 'datetime-local', max: '9999-12-31T23:59', step: 'any' })
  if (iso) input.valueAsNumber = Date.parse(iso) - new Date(iso).getTimezoneOffset() * 60_000
  return input
}
