/** The list's search box, its choice of state, and its filter's fields. */

import type { Summary } from '../../summary.js'
import { button, field, h, redrawing, select, setText } from '../kit/dom.js'
import { causeOf } from '../kit/words.js'
import { type Filter, LISTINGS } from './filter.js'

export interface Tools {
  readonly element: HTMLElement
  /** False while a field holds what cannot be searched for. That field then says why. */
  isSound(): boolean
  offerCauses(causes: Summary['causes']): void
}

const TYPING_PAUSE_MS = 250

/** `onChange` gets undefined as soon as the fields are not sound. */
export function toolsFor(title: HTMLElement, first: Filter, onChange: (filter: Filter | undefined) => void): Tools {
  const placeholder = 'Label, key, path, tenant or id'
  const search = h('input', { type: 'search', id: 'search', value: first.search, placeholder, ariaLabel: 'Search' })
  const state = Object.assign(select(LISTINGS, first.state), { ariaLabel: 'State' })
  const cause = select({ [first.cause]: causeOf(first.cause) })
  const route = h('input', { value: first.route, placeholder: 'POST /v1/payouts' })
  const tenant = h('input', { value: first.tenant, maxLength: 255, autocapitalize: 'off' })
  const [since, until] = [new TimeField('First request from', first.since), new TimeField('Until', first.until)]
  const narrowing = [cause, route, tenant, since.input, until.input]
  const panel = h(
    'div',
    { className: 'filters', hidden: narrowing.every(({ value }) => !value) },
    field('Cause', cause),
    field('Route', route),
    field('Tenant', tenant),
    since.element,
    until.element,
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

  function isSound(): boolean {
    const isBackwards = until.iso !== '' && until.iso <= since.iso
    return [since.check(''), until.check(isBackwards ? 'Give a time after the start.' : '')].every(Boolean)
  }

  let typing: ReturnType<typeof setTimeout> | undefined
  function apply(): void {
    clearTimeout(typing)
    if (!element.isConnected) return
    const filter: Filter = {
      state: state.value as Filter['state'],
      search: search.value.trim(),
      cause: cause.value,
      route: route.value.trim(),
      tenant: tenant.value.trim(),
      since: since.iso,
      until: until.iso,
    }
    onChange(isSound() ? filter : undefined)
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
  // A time that is half typed has no value, and so sends no `input` event.
  for (const { input } of [since, until]) input.onkeyup = input.onblur = apply

  const drawCauses = redrawing<string[]>(cause, (names) =>
    names.map((value) => h('option', { value }, value ? causeOf(value) : 'Any')),
  )
  function offerCauses(causes: Summary['causes']): void {
    const chosen = cause.value
    drawCauses([...new Set(['', chosen, ...causes.map((counted) => counted.cause)])].sort())
    cause.value = chosen
  }
  offerCauses([])
  return { element, isSound, offerCauses }
}

/** It shows the browser's own time. */
class TimeField {
  readonly input = h('input', { type: 'datetime-local', max: '9999-12-31T23:59', step: 'any' })
  readonly element: HTMLElement
  private readonly problem = h('small', { className: 'problem', role: 'alert' })

  constructor(label: string, iso: string) {
    if (iso) this.input.valueAsNumber = Date.parse(iso) - new Date(iso).getTimezoneOffset() * 60_000
    this.element = h('div', {}, field(label, this.input), this.problem)
  }

  get iso(): string {
    return this.input.value && new Date(this.input.value).toISOString()
  }

  /** Shows what is wrong with the field, or else `problem`. True if there is neither. */
  check(problem: string): boolean {
    const text = this.input.validity.badInput ? 'Fill in every part of a real date and time, and AM or PM.' : problem
    setText(this.problem, text)
    this.input.ariaInvalid = `${text !== ''}`
    return text === ''
  }
}
