/** The way to the page of a key that the store does not have, where it can be marked as taken. */
import { Dialog } from '../kit/dialog.js'
import { button, field, h } from '../kit/dom.js'
import { linkTo } from '../kit/words.js'
import type { Filter } from './filter.js'

export function forgottenKeyOffer(filter: Filter): HTMLElement {
  const ask = button('Mark a key as taken…', 'quiet link', () => askWhichKey(filter))
  return h('p', { className: 'soft' }, 'Has a restore forgotten it? ', ask)
}

function askWhichKey(filter: Filter): void {
  const input = (value: string): HTMLInputElement =>
    h('input', { value, required: true, maxLength: 255, pattern: '.*\\S.*', autocapitalize: 'off' })
  const [tenant, key] = [input(filter.tenant), input(filter.search)]
  const dialog = new Dialog('Which key was forgotten?', undefined)
  dialog.offer('Look it up', false)
  dialog.onConfirm = () => location.assign(linkTo({ tenant: tenant.value.trim(), key: key.value.trim() }).href)
  dialog.show(field('Tenant', tenant, 'Just as the list shows it for this caller’s other keys.'), field('Key', key))
}
