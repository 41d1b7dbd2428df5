/** The keyboard: `/` to search, `j`, `k` and the arrows to move, `x` to select, and Esc to go back. */

export function onShortcut(event: KeyboardEvent): void {
  const from = event.target as HTMLElement
  if (
    event.ctrlKey ||
    event.metaKey ||
    event.altKey ||
    from.closest('dialog') ||
    document.querySelector('dialog[open]')
  )
    return
  const search = document.getElementById('search')
  const links = [...document.querySelectorAll<HTMLElement>('main tbody a')]
  const row = from.closest('tbody tr')
  const at = links.findIndex((link) => row?.contains(link))
  let target: HTMLElement | null | undefined
  if (event.key === 'ArrowDown' && (from === search || row)) target = links[at + 1]
  else if (event.key === 'ArrowUp' && row) target = links[at - 1] ?? search
  else if (from.matches('input:not([type=checkbox]), select')) return
  else if (event.key === 'j') target = links[at + 1]
  else if (event.key === 'k') target = links[at - 1]
  else if (event.key === '/') target = search
  else if (event.key === 'x') row?.querySelector('input')?.click()
  else if (event.key === 'Escape') document.getElementById('back')?.click()
  if (!target) return
  event.preventDefault()
  target.focus()
}
