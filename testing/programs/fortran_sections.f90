! flang passes an array section that has gaps as if it had none. The program must still get the
! right elements, or else stop.
! flags: -gline-directives-only
include 'support/test.inc'

module scenarios
  use test
  implicit none
  integer, target :: whole(8, 6), model(8, 6)
contains
  subroutine add(a, k)
    integer :: a(:, :)
    integer :: k, i, j
    !$omp target teams distribute parallel do collapse(2)
    do j = 1, size(a, 2)
      do i = 1, size(a, 1)
        a(i, j) = a(i, j) + k * (i + 10 * j)
      end do
    end do
  end subroutine

  subroutine add_on_host(a, k)
    integer :: a(:, :)
    integer :: k, i, j
    forall (i=1:size(a, 1), j=1:size(a, 2)) a(i, j) = a(i, j) + k * (i + 10 * j)
  end subroutine

  subroutine of_a_mapped_array()
    whole = 0; model = 0
    !$omp target data map(tofrom: whole)
    call add(whole(2:7, 2:5), 1)
    call add(whole(1:8:3, 1:6:2), 2)
    call add(whole(8:1:-1, 6:1:-2), 3)
    !$omp end target data
    call add_on_host(model(2:7, 2:5), 1)
    call add_on_host(model(1:8:3, 1:6:2), 2)
    call add_on_host(model(8:1:-1, 6:1:-2), 3)
    call check(all(whole == model), 'sections of a mapped array')
  end subroutine

  subroutine mapped_with_its_array()
    integer, pointer :: row(:)
    whole = 0
    row => whole(3, :)
    !$omp target map(tofrom: row, whole)
    row(6) = 4
    whole(1, 1) = 1
    !$omp end target
    call check(whole(3, 6) == 4 .and. sum(whole) == 5, 'a section that is mapped with its array')
  end subroutine

  subroutine updated()
    integer, pointer :: p(:, :)
    whole = 1; model = 1
    !$omp target enter data map(to: whole)
    whole = 2
    p => whole(2:8:2, 5:1:-2)
    !$omp target update to(p)
    model(2:8:2, 5:1:-2) = 2
    whole = 0
    p => whole(1:4, 1:3)
    !$omp target update from(p)
    call check(all(p == model(1:4, 1:3)) .and. sum(whole) == sum(p), 'an update from the device')
    !$omp target exit data map(from: whole)
    call check(all(whole == model), 'an update to the device')
  end subroutine

  ! The edges of a grid, as a halo exchange updates them.
  subroutine edges()
    integer, allocatable :: u(:, :)
    integer :: n
    n = 6
    allocate (u(0:7, n), source=1)
    model = 1
    !$omp target enter data map(to: u)
    u = 2
    !$omp target update to(u(0, :), u(n:n, 2:n), u(2:3, 3:n - 1), u(0:n + 1, n - 5:2))
    model(1, :) = 2; model(7, 2:) = 2; model(3:4, 3:5) = 2; model(:, 1:2) = 2
    u = 0
    !$omp target update from(u(n, :))
    call check(all(u(n, :) == model(7, :)) .and. sum(u) == sum(model(7, :)), 'a row that comes back')
    u = 0
    !$omp target update from(u(n:n, n:n))
    call check(u(n, n) == 2 .and. sum(u) == 2, 'an element that comes back')
    !$omp target exit data map(from: u)
    call check(all(u == model), 'the edges of a grid')
  end subroutine

  subroutine misuse(n)
    integer, pointer :: p(:, :)
    integer :: n
    p => whole(2:7, :)
    if (scenario() /= 'absent') then
      !$omp target enter data map(to: whole)
    end if
    select case (scenario())
    case ('absent')
      !$omp target enter data map(to: p)
    case ('always')
      !$omp target enter data map(always, to: p)
    case ('last')
      !$omp target exit data map(from: p)
    case ('ambiguous')
      !$omp target update from(p(1:n, 1:n))
    case ('element')
      !$omp target update from(p(n, n))
    case default
      !$omp target update from(whole(n, :))
    end select
  end subroutine
end module

program fortran_sections
  use scenarios
  if (scenario() /= '') then
    call misuse(2)
    stop
  end if
  call of_a_mapped_array()
  call mapped_with_its_array()
  call updated()
  call edges()
  call expect('absent', '', "'p' is not contiguous.*map the whole array")
  call expect('always', '', "(line [0-9]+ of .*misuse|sections.f90:[0-9]+) failed.*'p' is not contiguous.*update")
  call expect('last', '', "'p' is not contiguous.*target update")
  call expect('ambiguous', '', "which elements the update of 'p\(1:n,1:n\)' means.*pointer")
  call expect('element', '', "wrong start for 'p\(n,n\)'.*as a range")
  call expect('row', '', "which elements the update of 'whole\(n,:\)' means.*pointer")
  print '(a)', 'ok'
end program
