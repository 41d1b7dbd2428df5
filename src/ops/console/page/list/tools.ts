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
  const definition = h('input', { value: first.definition, autocapitalize: 'off' })
  const version = h('input', { value: first.version, inputMode: 'numeric' })
  const versionField = new CheckedField('Version', version)
  const narrowing = [cause, route, tenant, definition, version, since.input, until.input]
  const panel = h(
    'div',
    { className: 'filters', hidden: narrowing.every(({ value }) => !value) },
    field('Cause', cause),
    field('Route', route),
    field('Tenant', tenant),
    field('Operation', definition),
    versionField.element,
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
    const isVersion = /^([1-9]\d{0,8})?$/.test(version.value.trim())
    return [
      versionField.check(isVersion ? '' : 'Write a whole number from 1.'),
      since.check(''),
      until.check(isBackwards ? 'Give a time after the start.' : ''),
    ].every(Boolean)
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
      definition: definition.value.trim(),
      version: version.value.trim(),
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

class CheckedField {
  readonly element: HTMLElement
  private readonly problem = h('small', { className: 'problem', role: 'alert' })

  constructor(
    label: string,
    readonly input: HTMLInputElement,
  ) {
    this.element = h('div', {}, field(label, input), this.problem)
  }

  /** Shows what is wrong with the field. True if nothing is. */
  check(problem: string): boolean {
    setText(this.problem, problem)
    this.input.ariaInvalid = `${problem !== ''}`
    return problem === ''
  }
}

/** It shows the browser's own time. */
class TimeField extends CheckedField {
  constructor(label: string, iso: string) {
    super(label, h('input', { type: 'datetime-local', max: '9999-12-31T23:59', step: 'any' }))
    if (iso) this.input.valueAsNumber = Date.parse(iso) - new Date(iso).getTimezoneOffset() * 60_000
  }

  get iso(): string {
    return this.input.value && new Date(this.input.value).toISOString()
  }

  override check(problem: string): boolean {
    const isPartial = this.input.validity.badInput
    return super.check(isPartial ? 'Fill in every part of a real date and time, and AM or PM.' : problem)
  }
}
