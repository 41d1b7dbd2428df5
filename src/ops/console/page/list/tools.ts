/** The search box and the filter's fields. */
import type { Summary } from '../../summary.js'
import { button, field, h, redrawing, select } from '../kit/dom.js'
import { causeOf } from '../kit/words.js'
import { type Filter, LISTINGS } from './filter.js'

export interface Tools {
  readonly element: HTMLElement
  offerCauses(causes: Summary['causes']): void
}

const TYPING_PAUSE_MS = 250

export function toolsFor(title: HTMLElement, first: Filter, onChange: (filter: Filter) => void): Tools {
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
