/** The keyboard: `/` to search, `j`, `k` and the arrows to move, `x` to select, `s` to settle, and Esc to go back. */
import { h } from './dom.js'

export function onShortcut(event: KeyboardEvent): void {
  const from = event.target as HTMLElement
  const isInDialog = from.closest('dialog') || document.querySelector('dialog[open]')
  if (event.ctrlKey || event.metaKey || event.altKey || isInDialog) return
  const search = document.getElementById('search')
  const links = [...document.querySelectorAll<HTMLElement>('main tbody a')]
  const row = from.closest('tbody tr')
  const at = links.findIndex((link) => row?.contains(link))
  const bookmark = at < 0 ? document.querySelector<HTMLElement>('.bookmark a') : null
  let target: HTMLElement | null | undefined
  if (event.key === 'ArrowDown' && (from === search || row)) target = links[at + 1]
  else if (event.key === 'ArrowUp' && row) target = links[at - 1] ?? search
  else if (from.matches('input:not([type=checkbox]), select')) return
  else if (event.key === 'j') target = bookmark ?? links[at + 1]
  else if (event.key === 'k') target = bookmark ?? links[at - 1]
  else if (event.key === '/') target = search
  else if (event.key === 's') target = document.querySelector<HTMLElement>('#verdicts button')
  else if (event.key === 'x') row?.querySelector('input')?.click()
  else if (event.key === 'Escape') document.getElementById('back')?.click()
  if (!target) return
  event.preventDefault()
  target.focus()
}

export function keyboardHelp(): HTMLElement {
  const kbd = (key: string): HTMLElement => h('kbd', {}, key)
  const moving = [kbd('/'), ' search · ', kbd('j'), ' ', kbd('k'), ' move · ', kbd('Enter'), ' open · ']
  return h('span', { className: 'soft keys-help' }, ...moving, kbd('x'), ' select · ', kbd('s'), ' settle')
}
